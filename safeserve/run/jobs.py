"""`safeserve run`: the serving loop, which ends when a job against its server does."""

import os
from collections.abc import Sequence

from safeserve.errors import Stopped
from safeserve.process.job import Job, JobEnded
from safeserve.report.style import Tone
from safeserve.run.announcing import endpoint_of
from safeserve.run.launcher import Running
from safeserve.run.serving import serve
from safeserve.run.session import Session
from safeserve.units import counted

_NO_KEY = "EMPTY"  # OpenAI's client refuses to start without one.


def _variables(session: Session, running: Running) -> dict[str, str]:
    endpoint = endpoint_of(session, running)
    assert endpoint
    variables = {
        "OPENAI_BASE_URL": f"{endpoint.url}/v1",
        "OPENAI_API_KEY": running.server.api_key or _NO_KEY,
        "SAFESERVE_MODEL": endpoint.model or running.server.launch.model,
    }
    # Each client has its own variables for a proxy, and would send it even requests to this machine, key and all.
    for name, other in (("no_proxy", "NO_PROXY"), ("NO_PROXY", "no_proxy")):
        hosts = os.environ.get(name) or os.environ.get(other)
        variables[name] = "*" if hosts == "*" else ",".join(filter(None, [hosts, endpoint.host]))
    return variables


def _say_how_it_went(session: Session, job: Job, was_stopped: bool) -> None:
    console, how = session.console, "was stopped, and ended" if was_stopped else "ended"
    console.say(f"the job {how} with exit code {job.exit_code}", Tone.BAD if job.exit_code else Tone.GOOD)
    if outages := console.state.outages:
        console.warn(f"the server went down {counted(outages, 'time')} during the job, so requests may have failed")


def run_job(session: Session, argv: Sequence[str]) -> int:
    """Returns the job's exit code. Raises SafeserveError if there is no server for it, or Stopped."""
    job = session.job = Job(argv, session.signals)

    def start_job(running: Running) -> None:
        if not job.has_started:
            session.console.say(f"running {os.path.basename(argv[0])}")  # Its arguments may be secret.
            job.start(os.environ | _variables(session, running))

    was_stopped = True
    try:
        serve(session, start_job)
    except JobEnded:
        was_stopped = False
    except Stopped:
        job.stop()
        raise Stopped(job.exit_code) from None
    finally:
        job.stop()
        if job.has_started:
            _say_how_it_went(session, job, was_stopped)
    return job.exit_code or 0
