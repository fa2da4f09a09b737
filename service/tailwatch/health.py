"""What is wrong with the service's own parts, as /readyz shows it."""


class Health:
    def __init__(self) -> None:
        self._problems: dict[str, str] = {}

    def report(self, part: str, problem: str | None) -> bool:
        """Say what ails a part, or None once it works again. Returns whether that is news."""
        news = self._problems.get(part) != problem
        if problem is None:
            self._problems.pop(part, None)
        else:
            self._problems[part] = problem
        return news

    def problems(self) -> dict[str, str]:
        return dict(self._problems)
