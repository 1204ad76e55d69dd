"""What the product tells a user, in a form that code can act on without reading the words."""

import dataclasses


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Notice(str):
    """A warning, or the reason for a refusal.

    Attributes:
        code: Its kind, such as `row_number`. Code and tests go by this.
        text: The sentences that the user reads.
        fix: A flag that mends it, whole and unquoted, such as `--ignore_columns=row id`; or "".
    """

    code: str
    text: str
    fix: str = ""

    def __new__(cls, code: str, text: str, fix: str = "") -> "Notice":
        notice = super().__new__(cls, text)
        vars(notice).update(code=code, text=text, fix=fix)
        return notice

    def __getnewargs__(self) -> tuple[str, str, str]:  # type: ignore[override]
        return self.code, self.text, self.fix
