"""Questions that only the user can answer, and the one message that asks them all."""

from collections.abc import Sequence

from tasks.wording import counted, flag
from tff_wide.errors import UserError
from tff_wide.notices import Notice

_MOST_SHOWN = 30


class Unanswered(UserError):
    """The data has problems, or raises `questions`."""

    questions: Sequence[Notice] = ()


def question(code: str, text: str, answers: dict[str, str]) -> Notice:
    """A question with each answer on a line, after the flags that give it. The first is its fix.

    Args:
        code: Its kind.
        text: What was seen, and the question.
        answers: By flag, whole and unquoted, the case in which to give it. Tabs part several flags.
    """
    lines = [text]
    for flags, case in answers.items():
        typed = (flag(*one[2:].split("=", 1)) if "=" in one else one for one in flags.split("\t"))
        lines.append(f"    {' '.join(typed)}  {case}")
    return Notice(code, "\n".join(lines), next(iter(answers)))


def refuse(problems: Sequence[str], questions: Sequence[Notice] = ()) -> None:
    """Raises one error with all the problems and questions, if there is any."""
    if not (problems or questions):
        return
    half = _MOST_SHOWN // 2  # the label's and the clients' come last
    lines = [*problems[:half], "...", *problems[-half:]] if problems[_MOST_SHOWN:] else [*problems]
    lines += [asked.text for asked in questions]
    if questions or len(problems) > 1:
        counts = (("problem", len(problems)), ("question", len(questions)))
        has = " and ".join(counted(count, noun) for noun, count in counts if count)
        lines.insert(0, f"The data has {has}{', which only you can answer' * bool(questions)}:")
    error = Unanswered("\n  ".join(lines), "questions" if questions else "refused")
    error.questions = questions
    raise error
