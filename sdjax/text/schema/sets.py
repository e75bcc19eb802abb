"""Lists the values that an array with `uniqueItems` can hold. No grammar can compare values that it cannot list."""

from sdjax.text.schema.shapes import Constants, Number, Shape

_FEW_NUMBERS = 60


def choices(shapes: list[Shape]) -> list[Constants]:
    """Returns a shape for each value that these have. Raises unless they are few."""
    values = []
    for shape in map(_listed_if_few, shapes):
        if not isinstance(shape, Constants):
            raise ValueError(
                f"uniqueItems can be enforced only among an enum's values or up to {_FEW_NUMBERS} integers; "
                "use a list in place of a set"
            )
        values += [(shape.kind, value) for value in shape.values]
    return [Constants(kind=kind, values=(value,)) for kind, value in dict.fromkeys(values)]


def _listed_if_few(shape: Shape) -> Shape:
    if not isinstance(shape, Number) or not shape.step or shape.step.denominator != 1:
        return shape
    multiples = shape.multiples()
    if multiples is None or multiples.stop - multiples.start > _FEW_NUMBERS:
        return shape
    return Constants(kind="number", values=tuple(int(count * shape.step) for count in multiples))
