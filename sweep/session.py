"""One run of a named sweep: its lock, its header, and the services that its stages use."""

import contextlib
import functools
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import TracebackType
from typing import Any

from ipd.errors import InputError
from sweep.errors import SweepFailed, format_error
from sweep.execution.gpus import CPU_FALLBACK_MESSAGE
from sweep.execution.processes import interrupt_main_thread
from sweep.execution.ray_backend.cluster import Cluster
from sweep.execution.ray_backend.dispatcher import Dispatcher
from sweep.execution.ray_backend.node_types import find_cluster_gpu_error
from sweep.execution.ray_backend.tune_adapter import run_trials
from sweep.execution.resources import Resources
from sweep.execution.runner import TrialRunner
from sweep.execution.task_runner import TaskRunner
from sweep.hashing import compute_digest
from sweep.redaction import mask_secrets
from sweep.reporting.progress import ProgressDisplay, ProgressReporter
from sweep.results.device_usage import FINAL_SCORING
from sweep.results.formatting import format_trial_counts
from sweep.results.records import SearchResult, TrialRecord
from sweep.results.stage_summary import StageSummary
from sweep.spec.identity import SweepIdentity
from sweep.spec.stage_config import StageConfig
from sweep.storage.object_store import ObjectStore
from sweep.storage.shards import Heartbeat
from sweep.study.header import SearchHeader, StageMetadata, SweepHeader
from sweep.study.reader import StoredSweep
from sweep.study.storage import StudyStorage, call_database
from sweep.study.trial_codec import StoredTrial
from sweep.timing import UsageMeter
from sweep.tracking.client import MlflowClient
from sweep.tracking.mirror import MlflowMirror
from sweep.tracking.registry import ModelRegistry
from sweep.trial import GpuProbe
from sweep.tuning.external_study import ExternalStudy
from sweep.tuning.search_definition import SearchDefinition

HEARTBEAT_INTERVAL_S, STOP_POLL_INTERVAL_S = 10, 1
USAGE_SAVE_INTERVAL_S = 10
TASK_RESULTS_PREFIX = ".tasks"
"""The prefix of task results under the sweep's prefix. No search's name starts with a dot."""


@dataclass(frozen=True)
class LaunchConfig:
    """The inputs of one run of a sweep. `SweepHeader` documents the shared fields."""

    name: str
    identity: SweepIdentity
    spec: dict[str, Any]
    release: str
    seed: int = 0
    learn_from: ExternalStudy | str | None = None
    accept_code_change: bool = False
    source_sweeps: list[str] = field(default_factory=list)
    stage_groups: dict[str, str | None] = field(default_factory=dict)
    summary_spec_keys: tuple[str, ...] = ()
    """The top-level keys of `spec` whose values invalidate the stage summaries when they change."""


def _try_with_timeout(action: Callable[[], Any], timeout_s: float) -> None:
    """Call `action` on a daemon thread, wait for up to `timeout_s`, and ignore any error."""

    def call_action() -> None:
        with contextlib.suppress(Exception):
            action()

    thread = threading.Thread(target=call_action, daemon=True)
    thread.start()
    thread.join(timeout_s)


class SweepSession:
    """One run of a sweep, as its stages see it.

    The constructor acquires the sweep's lock, and raises InputError if the sweep is already running
    or cannot be resumed with `launch`. Entering the context stores the header and starts the
    background threads. Leaving it records how the run ended and releases the lock.
    """

    def __init__(
        self,
        launch: LaunchConfig,
        store: ObjectStore,
        storage: StudyStorage,
        client: MlflowClient,
        cluster: Cluster,
        display: ProgressDisplay,
    ) -> None:
        self.name, self.store, self.storage, self.cluster = launch.name, store, storage, cluster
        self.progress = ProgressReporter(display)
        self._launch, self._client = launch, client
        self._lock = storage.create_sweep_lock(self.name)
        self._acquire_lock()
        stored_header = storage.load_header(self.name)
        self.is_resumed = stored_header is not None
        self.header = self._create_header(stored_header)
        self.widened_settings = (
            launch.identity.find_differences(stored_header.identity) if stored_header else {}
        )
        self.heartbeat = Heartbeat(store, self.header.prefix)
        self._heartbeat_error: Exception | None = None
        self._exit_event = threading.Event()
        self._trial_stop_requests = (
            storage.load_trial_stop_requests(self.name) if stored_header else {}
        )
        self._gpu_errors: dict[GpuProbe, str | None] = {}
        self._header_save_time = time.monotonic()
        self.trial_listeners: list[Callable[[SearchResult, TrialRecord], None]] = []
        """Are called whenever a trial is paused or ends. One that raises stops the sweep."""
        self.task_runner = TaskRunner(
            store,
            f"{self.header.prefix}/{TASK_RESULTS_PREFIX}",
            self.progress,
            functools.partial(self._create_meter, FINAL_SCORING),
            self._on_tick,
        )

    def _acquire_lock(self) -> None:
        # Retry, because `sweep status` and `sweep ui` hold the lock briefly to test it.
        for delay_s in (0, 0.1, 0.2, 0.4):
            time.sleep(delay_s)
            if call_database(self._lock.acquire):
                return
        raise InputError(
            f"the sweep {self.name} is already running. Watch it with `sweep status {self.name}`."
        )

    def _create_header(self, stored_header: SweepHeader | None) -> SweepHeader:
        launch = self._launch
        run_fields: dict[str, Any] = {
            "identity": launch.identity.mask_secrets(),
            "spec": mask_secrets(launch.spec),
            "release": launch.release,
            "start_time": time.time(),
            "state": "running",
            "source_sweeps": launch.source_sweeps,
            "stage_groups": launch.stage_groups,
        }
        if stored_header is None:
            prefix = f"sweeps/{self.name}-{uuid.uuid4().hex[:8]}"
            return SweepHeader(store=self.store.url, prefix=prefix, **run_fields)
        launch.identity.check_can_resume(
            stored_header.identity, self.name, accept_code=launch.accept_code_change
        )
        if stored_header.store != self.store.url:
            raise InputError(
                f"the sweep {self.name} stores its files in {stored_header.store}, "
                f"but the store is now {self.store.url}"
            )
        return stored_header.model_copy(update=run_fields)

    def __enter__(self) -> SweepSession:
        self._save_header()
        self.mirror = MlflowMirror(self._client, self.name, self.header, self.store, self.log)
        self.registry = ModelRegistry(self._client)
        threading.Thread(target=self._send_heartbeats, daemon=True, name="heartbeat").start()
        threading.Thread(target=self._poll_stop_requests, daemon=True, name="stop").start()
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._exit_event.set()
        self.progress.clear()
        if error is None:
            self.mirror.stop()
            self._close("finished")
            return
        # An unavailable server may have caused the error, so each step has a timeout. The next run
        # repairs whatever is left incomplete.
        is_interrupted = isinstance(error, KeyboardInterrupt)
        reason = "it was interrupted" if is_interrupted else format_error(error)
        flush_timeout_s = 0.5 if is_interrupted else 10
        step_timeout_s = flush_timeout_s + 2
        _try_with_timeout(lambda: self.mirror.flush(flush_timeout_s), step_timeout_s)
        _try_with_timeout(self.mirror.stop, step_timeout_s)
        _try_with_timeout(lambda: self._close(f"stopped: {reason}"), step_timeout_s)

    def _close(self, state: str) -> None:
        self.header.state = state
        self._save_header()
        self.heartbeat.delete()
        self._lock.release()

    def _save_header(self) -> None:
        self.storage.save_header(self.name, self.header)
        self._header_save_time = time.monotonic()

    def _on_tick(self) -> None:
        if self._heartbeat_error:
            raise self._heartbeat_error
        if time.monotonic() - self._header_save_time > USAGE_SAVE_INTERVAL_S:
            self._save_header()

    def _send_heartbeats(self) -> None:
        try:
            while not self._exit_event.is_set():
                # Reacquire the lock, which PostgreSQL loses when it restarts.
                if not call_database(self._lock.acquire):
                    raise SweepFailed(f"another driver took over {self.name} during an outage")
                self.heartbeat.send()
                self._exit_event.wait(HEARTBEAT_INTERVAL_S)
        except Exception as error:
            self._heartbeat_error = error

    def _poll_stop_requests(self) -> None:
        """Pass the requests of `sweep stop`, which can run on any machine, to the main thread."""
        with contextlib.suppress(SweepFailed):  # The main thread will report the same outage.
            while not self._exit_event.wait(STOP_POLL_INTERVAL_S):
                if self.storage.is_stop_requested(self.name, self.header):
                    interrupt_main_thread()
                    return
                self._trial_stop_requests = self.storage.load_trial_stop_requests(self.name)

    def _create_meter(self, activity: str, resources: Resources) -> UsageMeter:
        activities = self.header.device_seconds.setdefault("GPU" if resources.gpus else "CPU", {})
        return UsageMeter(activities.setdefault(activity, {}), resources.gpus or resources.cpus)

    def resolve_torch_resources(
        self, stage: str, config: StageConfig, probe: GpuProbe
    ) -> Resources:
        """Return a trial's resources, without a GPU if `probe` fails on every GPU node.

        Raises:
            InputError: `config` requests GPUs explicitly, and none is usable.
        """
        resources = self.cluster.resolve_resources(stage, config, can_use_gpu=True)
        if not resources.gpus:
            return resources
        is_first_check = probe not in self._gpu_errors
        if is_first_check:
            self._gpu_errors[probe] = find_cluster_gpu_error(self.cluster, probe)
        if (error := self._gpu_errors[probe]) is None:
            return resources
        if config.gpus != "auto":
            raise InputError(
                f"{stage}.gpus is {config.gpus:g}, but torch cannot use the cluster's GPU: "
                f"{error}. Run `sweep doctor`, or use 0 or auto."
            )
        if is_first_check:
            self.log(CPU_FALLBACK_MESSAGE.format(error))
        return self.cluster.resolve_resources(stage, config, can_use_gpu=False)

    def _resolve_resources(self, search: SearchDefinition) -> Resources:
        stage, config = search.stage, search.config
        if search.uses_only_torch and search.find_gpu_error:
            return self.resolve_torch_resources(stage, config, search.find_gpu_error)
        return self.cluster.resolve_resources(stage, config, can_use_gpu=search.can_use_gpu)

    def log(self, line: str) -> None:
        """Show `line` in the sweep's progress output."""
        self.progress.log(line)

    def on_change(self, result: SearchResult, record: TrialRecord) -> None:
        """Forward a trial's change to MLflow and to the progress output."""
        self.mirror.on_change(result, record)
        if record.state != "running":
            self.progress.log_finished_trial(result, record)
            for listener in self.trial_listeners:
                listener(result, record)

    def save_metadata(self, metadata: StageMetadata) -> None:
        """Store `metadata` in the header, replacing any of the same type."""
        self.header.metadata[metadata.KEY] = metadata.model_dump()
        self._save_header()

    def load_stored_sweep(self, name: str | None = None) -> StoredSweep:
        """Read the current state of the sweep `name`, which defaults to this one."""
        return StoredSweep.open(name or self.name, self.storage)

    def run_search(self, search: SearchDefinition) -> SearchResult:
        """Run or resume `search` until its budget is used.

        Raises:
            InputError: The cluster cannot provide the resources that a trial requests.
            SweepFailed: The search cannot continue, or is required and has no usable trial.
        """
        resources = self._resolve_resources(search)
        method = self.header.get_search_method(search.stage)
        runner = self._create_runner(replace(search, method=method))
        result = runner.result
        self._save_search_header(runner, resources)
        self.mirror.sync_search(result)
        runner.recover_running_trials()

        def get_stop_requests() -> dict[int, str]:
            return self._trial_stop_requests.get(search.name, {})

        for number, reason in get_stop_requests().items():
            runner.stop_trial(number, reason)

        def on_tick(wait_reason: str, pending_count: int) -> None:
            self._on_tick()
            self.progress.show_search(
                result, runner.active_trials, wait_reason, pending_count, runner.elapsed_seconds
            )

        if runner.has_work:
            self.log(f"{format_trial_counts(result)}, with {resources} per trial")
            self.task_runner.release_workers()
            meter = self._create_meter(result.short_name, resources)
            dispatcher = Dispatcher(
                runner, self.cluster, resources, self.heartbeat, meter, on_tick, get_stop_requests
            )
            run_trials(dispatcher)
        elif self.widened_settings and search.is_main:
            self.log(f"{search.stage} has used its budget. Increase `trials` to try more values.")
        self.progress.clear()
        self.mirror.flush()
        self.log(format_trial_counts(result))
        if search.is_required and not result.rank_trials():
            first_failure = next(iter(result.filter_by_state("failed")), None)
            raise runner.create_failure(result.explain_no_best_trial(), first_failure)
        return result

    def _create_runner(self, search: SearchDefinition) -> TrialRunner:
        source = self._launch.learn_from if search.is_main else None
        runner = TrialRunner(
            search,
            self.storage.open_study(self.name, search.name, search.objective_spec),
            self.store,
            f"{self.header.prefix}/{search.name}",
            self,
            seed=self._launch.seed,
            warm_start_trials=self._load_warm_start_trials(source, search),
        )
        self._log_restarted_continuations(runner)
        if source:
            trial_count = runner.trial_queue.warm_start_count
            self.log(
                f"{search.stage}: warm-starting from {trial_count} compatible trials of {source}"
            )
        return runner

    def _log_restarted_continuations(self, runner: TrialRunner) -> None:
        for number in runner.search.continuations:
            record = runner.result.records[number]
            if not runner.trial_queue.is_continuation_pending(number):
                continue
            if not runner.trial_queue.scheduler.can_resume:
                cause = "is not known to support resuming"
            elif not runner.get_checkpoint_store(record).has_final():
                cause = "has no final checkpoint"
            else:
                continue
            trial_name = runner.result.format_trial_name(record)
            self.log(f"{trial_name} {cause}, so its training restarts from the beginning.")

    def _load_warm_start_trials(
        self, source: ExternalStudy | str | None, search: SearchDefinition
    ) -> list[StoredTrial]:
        """Return the ranked trials of a sweep or an Optuna study, if its objective is the same."""
        if not source:
            return []
        if isinstance(source, ExternalStudy):
            return source.select_trials(search.config.space, search.objective_spec)
        source_sweep = self.load_stored_sweep(source)
        result = source_sweep.stages.get(search.stage)
        if result is None or result.objective_spec.directions != search.objective_spec.directions:
            return []
        return source_sweep.load_stored_trials(result, result.rank_trials())

    def _save_search_header(self, runner: TrialRunner, resources: Resources) -> None:
        search, result = runner.search, runner.result
        self.header.searches[search.name] = SearchHeader(
            stage=search.stage,
            directions=list(search.objective_spec.directions.items()),
            constraints=search.objective_spec.constraints,
            budget=result.budget,
            resources={"cpus": resources.cpus, "gpus": resources.gpus},
            minutes=result.minutes,
            reports_per_trial=result.reports_per_trial,
            total_reports=result.total_reports,
            method=runner.trial_queue.method,
            defaults=mask_secrets(search.defaults),
            covers_space=search.config.exhausts_space,
            aggregate=search.objective_spec.aggregate,
            conditions=list(result.conditions),
            target=result.target,
            run_labels=list(result.run_labels),
        )
        if search.is_main:
            self.header.stages[search.stage] = search.name
        self._save_header()

    def save_finalist_ranking(self, result: SearchResult, numbers: list[int]) -> None:
        """Rank the trials `numbers` first, in that order, regardless of their individual scores."""
        self.header.searches[result.name].finalists = numbers
        self._save_header()

    def remove_stage_summary(self, name: str) -> None:
        """Remove the summary `name` from the header, if it is there."""
        if self.header.stage_summary_keys.pop(name, None):
            self._save_header()

    def save_stage_summary(
        self,
        name: str,
        result: SearchResult,
        create_summary: Callable[[], StageSummary],
        *cache_inputs: Any,
    ) -> None:
        """Store a stage's summary of `result`, unless the stored summary is up to date.

        Args:
            name: The summary's name in the sweep.
            result: The search that is summarised.
            create_summary: Computes the summary. It is called only if the trials, the spec's
                `summary_spec_keys` or `cache_inputs` have changed since its last call.
            cache_inputs: Any other JSON-serialisable values that the summary depends on.
        """
        spec_values = [self.header.spec.get(key) for key in self._launch.summary_spec_keys]
        # A larger budget may finish paused trials without adding any new ones.
        if paused_count := result.count_states().get("paused"):
            cache_inputs = (*cache_inputs, paused_count)
        digest = compute_digest([name, len(result.records), spec_values, *cache_inputs])
        key = f"{result.prefix}/conclusion-{digest[:8]}"
        if self.header.stage_summary_keys.get(name, key) != key or self.store.get(key) is None:
            self.store.put(key, create_summary().to_bytes())
        self.task_runner.release_workers()
        self.task_runner.delete_results()
        self.header.stage_summary_keys[name] = key
        self._save_header()
