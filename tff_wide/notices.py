"""What the product tells a user, in a form that code can act on without reading the words."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Notice:
    """A warning, or the reason for a refusal.

    Attributes:
        code: Its kind, such as `row_number`. Code and tests go by this.
        text: The sentences that the user reads.
        fix: A flag that mends it, whole and unquoted, such as `--ignore_columns=row id`; or "".
    """

    code: str
    text: str
    fix: str = ""

    def __str__(self) -> str:
        return self.text
