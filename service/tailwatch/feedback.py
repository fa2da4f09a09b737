"""Taking feedback, and what is made of it: its history, a site's accuracy, and labelled cases."""

from pydantic import Field

from tailwatch.monitor.feedback import FEEDBACK, corrected_incidents
from tailwatch.monitor.incidents import INCIDENTS
from tailwatch.service import Service
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.fabric.identity import known_as
from tailwatch_pipelines.history import EARLIEST, LATEST, Span
from tailwatch_pipelines.incidents.feedback import Feedback, Found, at_once, lasted, standing, successors
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.reports.accuracy import Accuracy, accuracy
from tailwatch_pipelines.reports.case.files import AFTER, BEFORE, case_files, case_span
from tailwatch_pipelines.wording import closest, stable_id


class FeedbackEntry(Feedback):
    stands: bool = Field(description="False once later feedback has replaced it.")
    warnings: list[str] = Field([], description="Only in the answer to giving it: names that the store does not know.")


def incident_named(service: Service, id: str) -> Incident | None:
    """One that has been withdrawn is still known by its feedback."""
    results = service.store.results
    if incident := results.get(INCIDENTS, Incident, id):
        return incident
    return next((one.answer for one in _newest_first(service) if one.answer.id == id), None)


def give(service: Service, incident: Incident, found: Found) -> FeedbackEntry:
    """It is on disk when this returns."""
    results = service.store.results
    evidence = [one.model_copy(update={"series": []}) for one in incident.evidence]
    found, warnings = _spelled_as_known(service, incident, found)
    with service.store.database.write_lock:
        number = 1 + max((one.number for one in _newest_first(service)), default=0)
        near, earlier = results.overlapping(INCIDENTS, Incident, lasted(incident)), history_of(service, incident)
        feedback = Feedback(
            **dict(found),
            id=stable_id("fb", incident.id, number),
            number=number,
            given=service.store.clock(),
            answer=incident.model_copy(update={"evidence": evidence}),
            replaces=[one.id for one in earlier if one.stands and _is_all_in(service, one, incident)],
            beside=[one.id for one in at_once(incident, near) if one.id != incident.id],
        )
        results.put(FEEDBACK, [feedback])
    return FeedbackEntry(**dict(feedback), stands=True, warnings=warnings)


def entries(service: Service, span: Span) -> list[FeedbackEntry]:
    """On the incidents that were under way in `span`, newest first."""
    every = _newest_first(service)
    current = {one.id for one in standing(every)}
    return [FeedbackEntry(**dict(one), stands=one.id in current) for one in every if lasted(one.answer).overlaps(span)]


def history_of(service: Service, incident: Incident) -> list[FeedbackEntry]:
    """Newest first, with the feedback on the incidents that it has taken over."""
    near = [incident, *service.store.results.overlapping(INCIDENTS, Incident, lasted(incident))]
    found = entries(service, lasted(incident))
    return [one for one in found if any(heir.id == incident.id for heir in successors(one, near))]


def accuracy_of(service: Service, span: Span) -> Accuracy:
    judged = [one for one in entries(service, span) if one.stands]
    listed = service.store.results.overlapping(INCIDENTS, Incident, span)
    withdrawn = sum(not successors(one, listed) for one in judged)
    return accuracy(judged, max(len(listed) + withdrawn, len(judged)))


def case_of(service: Service, incident: Incident, asked: Span) -> dict[str, bytes]:
    """The files of a labelled case. Either end of `asked` may be open."""
    if not (judged := [one for one in history_of(service, incident) if one.stands]):
        raise InputError(f"nobody has said what {incident.id} was: give feedback on it first")
    if judged[0].answer.id != incident.id and len({(one.cause, one.device, one.port) for one in judged}) > 1:
        raise InputError(f"{incident.id} joins incidents that people judged differently: give feedback on it as it is")
    if judged[0].cause == "unexplained":
        raise InputError(f"a case needs a known cause, and the feedback on {incident.id} says unexplained")
    around = corrected_incidents(service.store, lasted(incident).widened(BEFORE, AFTER))
    others = [one for one in around if one.id != incident.id]
    usual = case_span(incident, others)
    span = Span(
        usual.start if asked.start == EARLIEST else asked.start, usual.end if asked.end == LATEST else asked.end
    )
    if not span.start <= incident.start < span.end:
        raise InputError("`from` and `to` must hold the incident's start")
    return case_files(service.history(), incident, judged[0], span, others, service.settings.incidents.pause_names)


def _newest_first(service: Service) -> list[Feedback]:
    return sorted(service.store.results.overlapping(FEEDBACK, Feedback), key=lambda one: -one.number)


def _is_all_in(service: Service, earlier: Feedback, incident: Incident) -> bool:
    """Feedback on an incident that has since been split still stands for the other pieces."""
    near = service.store.results.overlapping(INCIDENTS, Incident, lasted(earlier.answer))
    return all(one.id == incident.id for one in successors(earlier, near))


def _spelled_as_known(service: Service, incident: Incident, found: Found) -> tuple[Found, list[str]]:
    """So that `NODE07` or a short host name is not taken for another culprit. Also gives what is not known at all."""
    if found.device is None:
        return found, []
    history = service.history()
    known = history.names().select("device", "port").drop_nulls("device").rows()
    known += [*history.fabric(incident.start).by_port, *((host, None) for host in history.hosts.known)]
    known += history.read("settings").select("device", "port").unique().rows()
    for one in incident.culprits:
        known += [end for end in ((one.device, one.port), (one.peer_device, one.peer_port)) if end[0]]
    device, port = known_as(found.device, found.port, known, service.settings.identity)
    devices, ports = {name for name, _ in known}, {own for name, own in known if name == device and own}
    warnings = []
    if device not in devices:
        warnings.append(f"the feedback is kept, but no device named {device} is known{closest(device, devices)}")
    elif port and ports and port not in ports:
        warnings.append(f"the feedback is kept, but no port {port} of {device} is known{closest(port, ports)}")
    return found.model_copy(update={"device": device, "port": port}), warnings
