"""Polls a slice: requests it, starts the job, replaces it after a preemption, and deletes it when the job ends."""

import dataclasses
import logging
import re
import time
from pathlib import Path
from typing import NoReturn

from coaching_jax.launch import gcloud
from coaching_jax.launch.gcloud import ABSENT, GcloudFailed
from coaching_jax.launch.plan import GRACE_SECONDS, Job, Plan
from coaching_jax.support.errors import UserError

logger = logging.getLogger(__name__)

POLL_SECONDS = 30.0
HANG_SECONDS = 1800  # without a step, while steps are due
MAX_RESTARTS = 3  # on one slice; a new slice starts the count again
MAX_FAILED_STARTS = 5  # a new slice can take a few minutes to accept ssh
MAX_FAILED_POLLS = 20
MAX_FAILED_DELETIONS = 20
_LONGEST_BACKOFF = 32  # in polls
_UNDELETABLE = ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING")
_TERMINAL = ("SUSPENDED", "FAILED")  # such a request is never allocated again
_FINAL_STATUSES = {"2", "3"}  # a mistake, divergence or a collapse: the same command would fail again
# The service gives a shortage and a quota the same code, so only its message tells whether waiting can help.
_TRANSIENT_ERROR = re.compile(r"capacity|stockout|try again|unavailable|internal error|did not answer", re.IGNORECASE)
_PERMANENT_ERROR = re.compile(r"quota|permission", re.IGNORECASE)


@dataclasses.dataclass
class Supervisor:
    plan: Plan
    job: Job
    packed: Path  # the folder with the files that the workers get
    supervise: bool  # whether to stay until the command ends, or only until it has started
    max_wait_hours: float  # the longest wait for an active slice

    may_bill: bool = False  # whether a request may exist, as far as is known
    _requested: bool = False  # whether the present request is this supervisor's own
    _has_run: bool = False  # whether the command has run on any slice
    _starts: int = 0  # on the present slice
    _failed_starts: int = 0
    _refusals: int = 0  # failed requests since the command last started
    _last_error: str = ""
    _waiting_since: float = dataclasses.field(default_factory=time.monotonic)

    def watch(self) -> None:
        failed_polls = 0
        last_state = ""
        while True:
            try:
                queued = gcloud.describe(self.plan)
                self.may_bill = queued.state != ABSENT
                if queued.state != last_state:
                    logger.info("%s is %s.", self.plan.name, queued.state)
                    last_state = queued.state
                if self._handle(queued):
                    return
                failed_polls = 0
            except GcloudFailed as error:  # a slice that is being preempted stops answering before its state says so
                failed_polls += 1
                if self._should_give_up(failed_polls):
                    raise
                logger.warning("%s\nTrying again.", error)
            time.sleep(POLL_SECONDS)

    @property
    def _is_ours(self) -> bool:
        """Whether this supervisor made the present request, or has its command on that slice."""
        return self._requested or self._starts > 0

    def _should_give_up(self, failed_polls: int) -> bool:
        if not self.may_bill and not self._has_run:
            return True  # nothing is at stake, and the cause is most likely the login or the project
        if not self._has_run:
            return failed_polls >= MAX_FAILED_POLLS
        return failed_polls >= MAX_FAILED_POLLS and self._waited_too_long()  # an outage must not end a run of days

    def _handle(self, queued: gcloud.QueuedResource) -> bool:
        """Does what the request's state calls for. Returns whether the supervisor is done."""
        if not self._is_ours and queued.state not in (ABSENT, "DELETING", "SUSPENDING", *_TERMINAL):
            self._adopt_deadline(queued.deadline)
        if self.plan.deadline and time.time() >= self.plan.deadline:
            self._end_at_deadline(queued)
        if queued.state == "ACTIVE":
            return self._poll_workers()
        if queued.state in _TERMINAL:
            self._replace(queued)
        elif queued.state == ABSENT and not self._is_ours:
            self._request()
        elif queued.state in (ABSENT, "DELETING") and self._is_ours:
            raise UserError(f"Someone else has deleted {self.plan.name}, so the supervisor stops.")
        elif self._waited_too_long():  # SUSPENDING is waited out too: it ends in a preemption or in a failure
            self._delete()
            raise self._timeout_error()
        return False

    def _adopt_deadline(self, deadline: int | None) -> None:
        """A request keeps the deadline that it was made with, since its workers enforce that one."""
        if self.plan.deadline and (deadline is None or deadline > self.plan.deadline):
            raise UserError(
                f"{self.plan.name} was requested without this --max-hours, so its workers would not keep to it. "
                "Delete it first, or choose another --name."
            )
        if deadline != self.plan.deadline:
            self.plan = dataclasses.replace(self.plan, deadline=deadline)
            logger.warning("%s keeps its earlier --max-hours, until %s.", self.plan.name, self.plan.deadline_in_utc)

    def _end_at_deadline(self, queued: gcloud.QueuedResource) -> NoReturn:
        if queued.state == "ACTIVE":
            stop_command(self.plan)
        if queued.state != ABSENT:
            self._delete()
        raise UserError(
            f"--max-hours ended at {self.plan.deadline_in_utc}. The same command resumes, with a new limit."
        )

    def _poll_workers(self) -> bool:
        """Starts or restarts the command where needed. Returns whether the supervisor is done."""
        try:
            workers = gcloud.probe(self.plan)
            states = set(workers.states)
            running = {state for state in states if state.startswith("running")}
            is_final = states == {"0"} or states & _FINAL_STATUSES
            ended = self._starts and (is_final or self._starts > MAX_RESTARTS)
            if running:
                self._adopt(running)
                self._stop_if_hung(workers)
            elif not ended:
                self._start()
        except GcloudFailed as error:
            self._count_failed_start(error)
            raise
        self._has_run = True
        self._refusals = 0
        self._last_error = ""
        self._waiting_since = time.monotonic()
        if ended and not running:
            self._finish(states)
            return True
        return not self.supervise

    def _adopt(self, running: set[str]) -> None:
        """Accepts a command that is running already, if it is the same as ours."""
        if running != {self.job.running_state}:
            raise UserError(f"{self.plan.name} is busy with another command. Wait, or choose another --name.")
        if not self._starts:
            logger.info("A command is running there already, and is left alone.")
            self._starts = 1

    def _stop_if_hung(self, workers: gcloud.Workers) -> None:
        """Makes a crash of a hang, which the next poll restarts. While one worker compiles, the others only wait."""
        running = sum(state.startswith("running") for state in workers.states)
        stalled = sum(seconds >= HANG_SECONDS for seconds in workers.seconds_since_step)
        if self.supervise and stalled == running:
            logger.warning("The command has taken no step for %.0f minutes.", HANG_SECONDS / 60)
            stop_command(self.plan)

    def _start(self) -> None:
        for command in self.plan.deploy(self.job, self.packed):
            gcloud.run(command)
        self._starts += 1
        logger.info("Started. To follow it:\n  %s", self.plan.cli_command("logs"))

    def _count_failed_start(self, error: GcloudFailed) -> None:
        """Deletes a slice on which the command keeps failing to start. Only its own, since another's may be in use."""
        if self._starts or not self._requested:
            return
        self._failed_starts += 1
        if self._failed_starts >= MAX_FAILED_STARTS and gcloud.describe(self.plan).state == "ACTIVE":
            self._delete()
            self._back_off(f"The command could not be started on the slice. {error}", is_transient=False)

    def _finish(self, statuses: set[str]) -> None:
        """Prints the log and deletes the slice. It does so after a failure too, since nobody may be watching."""
        try:
            logger.info("%s", gcloud.run(self.plan.logs()))
        except GcloudFailed as error:
            logger.warning("%s", error)
        self._delete()
        if statuses != {"0"}:
            listed = " and ".join(sorted(statuses))
            raise UserError(f"The command failed on the slice, with the status {listed}. Its log is above.")

    def _replace(self, queued: gcloud.QueuedResource) -> None:
        """Deletes a request that was preempted or has failed, so that the next poll makes a new one."""
        is_leftover = not self._is_ours  # of an earlier command
        had_started = bool(self._starts)
        if is_leftover and queued.error:
            logger.info("The earlier request had failed: %s", queued.error)
        self._delete()
        if queued.state == "FAILED" and not is_leftover:
            self._back_off(f"The request failed: {queued.error or 'the service gives no reason'}")
        elif had_started:
            logger.info("The slice was taken away. Requesting a new one.")
        elif not is_leftover:
            self._back_off("The slice was taken away before the command had started.", is_transient=True)

    def _request(self) -> None:
        self.may_bill = True  # even if gcloud fails: its request may have arrived
        try:
            gcloud.run(self.plan.create())
        except GcloudFailed as error:
            if gcloud.describe(self.plan).state == ABSENT:
                self.may_bill = False
                return self._back_off(str(error))
        self._requested = True
        logger.info("Requested %s. Once active it costs money, until: %s", self.plan.tpu, self.plan.cli_command("down"))

    def _back_off(self, error: str, is_transient: bool | None = None) -> None:
        """After a failed request, waits before the next one, or raises if waiting cannot help."""
        if is_transient is None:
            is_transient = bool(_TRANSIENT_ERROR.search(error)) and not _PERMANENT_ERROR.search(error)
        # What worked once can work again: a preempted slice counts against quotas for a while.
        if not self.supervise or not (is_transient or self._has_run):
            raise UserError(error)
        self._last_error = error
        if self._waited_too_long():
            raise self._timeout_error()
        self._refusals += 1
        seconds = POLL_SECONDS * min(2**self._refusals, _LONGEST_BACKOFF)
        logger.warning("%s\nAsking again in %.0f seconds.", error, seconds)
        time.sleep(seconds)

    def _delete(self) -> None:
        delete(self.plan)
        self.may_bill = self._requested = False
        self._starts = self._failed_starts = 0

    def _waited_too_long(self) -> bool:
        return time.monotonic() - self._waiting_since > 3600 * self.max_wait_hours

    def _timeout_error(self) -> UserError:
        advice = "Raise --max-wait, or try another zone. The same command resumes."
        return UserError(f"No slice came within {self.max_wait_hours:g} hours. {advice}\n{self._last_error}".strip())


def stop_command(plan: Plan) -> None:
    """Has the workers stop the command and save their logs. A failure must not keep a slice from being deleted."""
    logger.info("Stopping the command, and saving the workers' logs.")
    try:
        gcloud.run(plan.stop(), timeout=GRACE_SECONDS)
    except GcloudFailed as error:
        logger.warning("%s\nThe last minutes of the logs may not have been saved.", error)


def delete(plan: Plan) -> None:
    """Deletes the slice, and returns once the service says that it is gone."""
    failures = 0
    while True:
        try:
            state = gcloud.describe(plan).state
            if state == ABSENT:
                return logger.info("Deleted %s. The bucket still holds the run and the data, and costs.", plan.name)
            if state not in _UNDELETABLE:
                gcloud.run(plan.delete())
                continue
            logger.info("%s is %s, and cannot be deleted until that ends. Waiting.", plan.name, state)
        except GcloudFailed as error:
            failures += 1
            if failures >= MAX_FAILED_DELETIONS:
                raise UserError(f"{plan.name} could not be deleted. {error}") from error
            logger.warning("%s\nTrying again.", error)
        time.sleep(POLL_SECONDS)
