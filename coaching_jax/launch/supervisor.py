"""Looks at a slice again and again, and each time does the one thing that it needs."""

import dataclasses
import logging
import re
import time
from collections.abc import Sequence

from coaching_jax.launch import gcloud
from coaching_jax.launch.gcloud import ABSENT, GcloudFailed
from coaching_jax.launch.plan import Plan, running_state
from coaching_jax.support.errors import UserError

logger = logging.getLogger(__name__)

POLL_SECONDS = 30.0
MAX_RESTARTS = 3  # on one slice; a new slice starts the count again
MAX_FAILED_STARTS = 5  # a new slice can take a few minutes to accept ssh
MAX_FAILED_POLLS = 20
MAX_FAILED_DELETIONS = 20
_LONGEST_BACKOFF = 32  # in polls
_UNDELETABLE = ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING")
_SPENT = ("SUSPENDED", "FAILED")  # such a request is never allocated again
_FINAL_STATUSES = {"2", "3"}  # a mistake, divergence or a collapse: the same command would fail again
# The service gives a shortage and a quota the same code, so only the words tell what waiting can mend.
_MAY_PASS = re.compile(r"capacity|stockout|try again|unavailable|internal error|did not answer", re.IGNORECASE)
_NEEDS_THE_USER = re.compile(r"quota|permission", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Job:
    command: Sequence[str]  # the words after `coaching`
    files: Sequence[str] = ()  # to copy to each worker's home


@dataclasses.dataclass
class Supervisor:
    plan: Plan
    job: Job
    stays: bool  # until the command ends; or else only until it has started
    max_wait_hours: float  # for an active slice, each time that there is none

    may_bill: bool = False  # whether a request may exist, as far as is known
    _requested: bool = False  # whether the present request is this supervisor's own
    _has_run: bool = False  # whether the command has run on any slice
    _starts: int = 0  # on the present slice
    _failed_starts: int = 0
    _refusals: int = 0  # requests since the command last started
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
                if self._attend(queued):
                    return
                failed_polls = 0
            except GcloudFailed as error:  # a slice that is being preempted stops answering before its state says so
                failed_polls += 1
                if self._gives_up_polling(failed_polls):
                    raise
                logger.warning("%s\nTrying again.", error)
            time.sleep(POLL_SECONDS)

    def _gives_up_polling(self, failed_polls: int) -> bool:
        if not self.may_bill and not self._has_run:
            return True  # nothing is at stake, and the cause is most likely the login or the project
        if not self._has_run:
            return failed_polls >= MAX_FAILED_POLLS
        return failed_polls >= MAX_FAILED_POLLS and self._waited_too_long()  # an outage must not end a run of days

    def _attend(self, queued: gcloud.Queued) -> bool:
        """Whether the watch is over."""
        if queued.state == "ACTIVE":
            return self._attend_workers()
        if queued.state in _SPENT:
            self._replace(queued)
        elif queued.state == ABSENT and not self._requested and not self._starts:
            self._request()
        elif queued.state in (ABSENT, "DELETING") and (self._requested or self._starts):
            raise UserError(f"Someone else has deleted {self.plan.name}, so the supervisor stops.")
        elif self._waited_too_long():  # SUSPENDING is waited out too: it ends in a preemption or in a failure
            self._delete()
            raise self._out_of_patience()
        return False

    def _attend_workers(self) -> bool:
        try:
            states = set(gcloud.probe(self.plan).states)
            running = {state for state in states if state.startswith("running")}
            ended = self._starts and (states == {"0"} or states & _FINAL_STATUSES or self._starts > MAX_RESTARTS)
            if running:
                self._adopt(running)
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
        return not self.stays

    def _adopt(self, running: set[str]) -> None:
        if running != {running_state(self.job.command)}:
            raise UserError(f"{self.plan.name} is busy with another command. Wait, or choose another --name.")
        if not self._starts:
            logger.info("A command is running there already, and is left alone.")
            self._starts = 1

    def _start(self) -> None:
        for command in self.plan.deploy(self.job.files, self.job.command):
            gcloud.run(command)
        self._starts += 1
        logger.info("Started. To follow it:\n  %s", self.plan.own_command("logs"))

    def _count_failed_start(self, error: GcloudFailed) -> None:
        """Gives up a slice of this supervisor's own on which nothing has ever run. Another's may be in use."""
        if self._starts or not self._requested:
            return
        self._failed_starts += 1
        if self._failed_starts >= MAX_FAILED_STARTS and gcloud.describe(self.plan).state == "ACTIVE":
            self._delete()
            self._refused(f"The command could not be started on the slice. {error}", may_pass=False)

    def _finish(self, statuses: set[str]) -> None:
        """Nobody may be watching, so the slice goes either way."""
        try:
            logger.info("%s", gcloud.run(self.plan.logs()))
        except GcloudFailed as error:
            logger.warning("%s", error)
        self._delete()
        if statuses != {"0"}:
            listed = " and ".join(sorted(statuses))
            raise UserError(f"The command failed on the slice, with the status {listed}. Its log is above.")

    def _replace(self, queued: gcloud.Queued) -> None:
        is_leftover = not self._requested and not self._starts  # of an earlier command
        had_started = bool(self._starts)
        if is_leftover and queued.error:
            logger.info("The earlier request had failed: %s", queued.error)
        self._delete()
        if queued.state == "FAILED" and not is_leftover:
            self._refused(f"The request failed: {queued.error or 'the service gives no reason'}")
        elif had_started:
            logger.info("The slice was taken away. Requesting a new one.")
        elif not is_leftover:
            self._refused("The slice was taken away before the command had started.", may_pass=True)

    def _request(self) -> None:
        self.may_bill = True  # even if gcloud fails: its request may have arrived
        try:
            gcloud.run(self.plan.create())
        except GcloudFailed as error:
            if gcloud.describe(self.plan).state == ABSENT:
                self.may_bill = False
                return self._refused(str(error))
        self._requested = True
        logger.info("Requested %s. Once active it costs money, until: %s", self.plan.tpu, self.plan.own_command("down"))

    def _refused(self, error: str, may_pass: bool | None = None) -> None:
        """Ends the watch, or waits before the next request. No request exists at this point."""
        if may_pass is None:
            may_pass = bool(_MAY_PASS.search(error)) and not _NEEDS_THE_USER.search(error)
        # What worked once can work again: a preempted slice counts against quotas for a while.
        if not self.stays or not (may_pass or self._has_run):
            raise UserError(error)
        self._last_error = error
        if self._waited_too_long():
            raise self._out_of_patience()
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

    def _out_of_patience(self) -> UserError:
        advice = "Raise --max-wait, or try another zone. The same command resumes."
        return UserError(f"No slice came within {self.max_wait_hours:g} hours. {advice}\n{self._last_error}".strip())


def delete(plan: Plan) -> None:
    """Returns only once the service says that the request is gone."""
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
