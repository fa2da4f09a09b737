"""A notice as a Slack message. Whatever came from telemetry or people goes in `plain_text`, which Slack does not
read for mentions, links or formatting."""

from typing import Any

from tailwatch.alerts.outbox import Notice
from tailwatch_pipelines.wording import moment

# Slack refuses the whole message if one text is longer.
HEADER_CHARACTERS, SECTION_CHARACTERS = 150, 2000


def slack_message(notice: Notice) -> dict[str, Any]:
    alert = notice.alert
    headline = f"[{notice.event.upper()}] {alert.title}"
    if notice.event == "acknowledged" and (seen := alert.acknowledged):
        texts = [f"Acknowledged by {seen.by or 'someone'}. {seen.comment or ''}"]
    elif notice.event == "resolved":
        texts = [alert.resolution or "", alert.summary]
    else:
        evidence = "\n".join(f"• {line}" for line in alert.evidence)
        texts = [alert.summary, evidence, f"Next: {alert.runbook}" if alert.runbook else ""]
    period = f"{moment(alert.start)} to {moment(alert.end)}" if alert.end else f"Since {moment(alert.start)}"
    links = [
        f"<{_escaped(url)}|{name}>" for name, url in (("Tailwatch", alert.link), ("Grafana", alert.dashboard)) if url
    ]
    return {
        # What a phone's notification shows. Slack reads its control characters even with formatting off.
        "text": _escaped(_cut(headline, SECTION_CHARACTERS)),
        "mrkdwn": False,
        "blocks": [
            {"type": "header", "text": _plain(headline, HEADER_CHARACTERS)},
            *({"type": "section", "text": _plain(text, SECTION_CHARACTERS)} for text in texts if text.strip()),
            {
                "type": "context",
                "elements": [{"type": "mrkdwn", "text": " · ".join([period, *links]), "verbatim": True}],
            },
        ],
    }


def _plain(text: str, most: int) -> dict[str, Any]:
    escaped = _escaped(text.strip())
    if len(escaped) > most:
        # Never cut inside an escape.
        kept = escaped[: most - 1]
        escaped = (kept[: kept.rindex("&")] if kept.rfind("&") > kept.rfind(";") else kept) + "…"
    return {"type": "plain_text", "text": escaped, "emoji": False}


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _escaped(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
