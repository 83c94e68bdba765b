"""The settings that a server is meant to have. It is degraded as far as it differs from them."""

from dataclasses import dataclass

from safeserve.budget.policy import Policy
from safeserve.engine.fixed_flags import DEFAULT_PORT, read_address
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.profiles.record import Record
from safeserve.profiles.store import Profile
from safeserve.run import saved_profiles
from safeserve.run.session import Session
from safeserve.run.start import Start, cuts_a_pin


@dataclass(frozen=True)
class Intent:
    settings: VllmSettings
    is_pinned: bool = False  # `tune` proved these settings
    untested_because: str | None = None  # why what `tune` proved says nothing of this server

    @property
    def is_proved_here(self) -> bool:
        return self.is_pinned and not self.untested_because


def _of_named(session: Session, profile: Profile, typed: VllmSettings) -> Intent:
    """The profile's settings are among those asked for."""
    if not (profile.record and profile.record.verified == "stressed"):
        return Intent(typed)
    drift = profile.record.drift_of_machine(session.fingerprint.where_known(profile.record.fingerprint))
    problem = f"the pinned profile {profile.path} was not tested as it now runs: {'; '.join(drift)}"
    return Intent(typed, True, problem if drift else None)


def _is_for_this_server(session: Session, profile: Profile, record: Record) -> bool:
    """Other flags on another port are a second server of the model, which was never pinned."""
    port = read_address(session.invocation.command).port
    has_same_port = str(profile.config.get("port", DEFAULT_PORT)) == str(port)
    return has_same_port or record.fingerprint.has_flags_of(session.fingerprint)


def _of_saved(session: Session, typed: VllmSettings) -> Intent:
    for profile in saved_profiles.usable(session):
        if profile.stressed and (pinned := saved_profiles.settings_in(session, profile)):
            return Intent(pinned, is_pinned=True)
    dropped = [
        (saved_profiles.drift(session, profile.record) or ["it has been edited"], profile.path)
        for profile in session.store.pinned_for(session.fingerprint.model)
        if profile.record and _is_for_this_server(session, profile, profile.record)
    ]
    if not dropped:
        return Intent(typed)
    drift, path = min(dropped, key=lambda pair: len(pair[0]))
    return Intent(typed, untested_because=f"the pinned profile {path} is not used: {'; '.join(drift)}")


def users_choice(session: Session) -> VllmSettings:
    """The share that --safe-memory leaves is part of it, unless that cuts what was pinned.

    The host's reserve on unified memory is safeserve's choice.
    """
    if session.safe_options.memory == Policy.memory:
        return session.typed
    return session.typed if cuts_a_pin(session) else session.permitted


def intent_of(session: Session, start: Start) -> Intent:
    typed = users_choice(session)
    if start.is_tuned:
        return Intent(start.settings, is_pinned=True)
    if start.profile and start.profile.stressed:
        return _of_saved(session, typed)
    if session.safe_options.pinned_under:
        return Intent(typed, is_pinned=True)
    if profile := session.invocation.named_profile:
        return _of_named(session, profile, typed)
    return _of_saved(session, typed) if session.uses_store else Intent(typed)
