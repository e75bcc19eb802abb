"""How each kind of drafter is trained and saved. `base.py` has the protocol."""

from sdjax.train.students.base import Student
from sdjax.train.students.eagle3 import Eagle3Student
from sdjax.train.students.medusa import MedusaStudent
from sdjax.train.students.mlp_speculator import MLPStudent

STUDENTS: dict[str, type[Student]] = {"eagle3": Eagle3Student, "medusa": MedusaStudent, "mlp_speculator": MLPStudent}
