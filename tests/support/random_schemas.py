"""Seeded random JSON schemas and values. Both draw on a few keys and scalars, so that they often meet."""

KEYS = ["a", "b", "ab", "c"]
SCALARS = [None, True, False, 0, 1, 2, 6, -3, 1.5, "", "a", "ab", "b1", "1", "null", 'a"\n']
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b", "^[ab]+$", r"\d$", "^(?!a)", r'["\n]']


def random_value(rng, depth=2):
    kind = rng.random()
    if not depth or kind < 0.4:
        return rng.choice(SCALARS)
    if kind < 0.6:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: random_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(4))}


def random_schema(rng, depth=2, is_exact=False):
    """With `is_exact`, it has only keywords for which a grammar loses no valid value."""

    def inner():
        return random_schema(rng, depth - 1, is_exact)

    def held():
        return {"$ref": "#"} if rng.random() < 0.1 else inner()

    def several(make):
        return [make() for _ in range(rng.randint(1, 3))]

    makers = {
        "type": lambda: rng.sample(TYPES, rng.randint(1, 4)),
        "enum": lambda: [random_value(rng, 1) for _ in range(6)],
        "required": lambda: rng.sample(KEYS, rng.randint(1, 2)),
        "pattern": lambda: rng.choice(PATTERNS),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "dependentRequired": lambda: {rng.choice(KEYS): [rng.choice(KEYS)]},
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], lambda: rng.randint(-1, 2)),
        **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], lambda: rng.randint(0, 2)),
        **dict.fromkeys(["minProperties", "maxProperties"], lambda: rng.randint(0, 2)),
    }
    nesting = {
        "properties": lambda: {key: held() for key in rng.sample(KEYS, rng.randint(1, 3))},
        "patternProperties": lambda: {rng.choice(PATTERNS): held()},
        "additionalProperties": lambda: rng.random() < 0.5 and held(),
        "propertyNames": inner,
        "items": held,
        "prefixItems": lambda: several(held),
        "dependentSchemas": lambda: {rng.choice(KEYS): inner()},
        **dict.fromkeys(["anyOf", "allOf"], lambda: several(inner)),
    }
    if not is_exact:
        makers["uniqueItems"] = lambda: True
        nesting |= dict.fromkeys(["not", "if", "then", "else", "contains"], inner)
        nesting |= {"oneOf": lambda: several(inner), "unevaluatedProperties": lambda: False}
    schema = {keyword: makers[keyword]() for keyword in rng.sample(list(makers), rng.randint(0, 2))}
    if depth:
        schema |= {keyword: nesting[keyword]() for keyword in rng.sample(list(nesting), rng.randint(1, 3))}
    if schema.get("uniqueItems"):  # A set's values have to be few.
        schema = {key: value for key, value in schema.items() if key not in ("prefixItems", "contains")}
        schema["items"] = {"enum": [0, 1, "a", "b", None, True]}
    return schema
