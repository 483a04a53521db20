"""Starts the worker and runs its sessions.

Exactly-once rests on one rule: after any Kafka error, close the clients and restart from the committed offsets.
"""

import logging
import threading
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from kafka.errors import KafkaError

from moodwire.errors import ThrottledLogger
from moodwire.inference.scoring import SecondOpinion, load_second_opinion, load_subjects
from moodwire.kafka.errors import TRANSIENT_ERRORS, translate_fatal_errors
from moodwire.kafka.writer import WriteRejectedError
from moodwire_schemas.labels import LABELS
from moodwire_worker.clock import Clock, SystemClock
from moodwire_worker.cluster_monitor import BackfillTracker
from moodwire_worker.connector import KafkaConnector
from moodwire_worker.labeller import BatchLimits, Labeller, LabellingComponents
from moodwire_worker.model_watcher import ModelWatcher, ServingModels
from moodwire_worker.monitoring import metrics
from moodwire_worker.monitoring.batch_metrics import MetricsRecorder
from moodwire_worker.monitoring.diagnostics import InputDiagnostics
from moodwire_worker.monitoring.health import HealthState, Lifecycle, serve_probes
from moodwire_worker.session import Session
from moodwire_worker.settings import WorkerSettings
from moodwire_worker.warm_up import compile_if_needed, warm_up_kernels

if TYPE_CHECKING:
    from moodwire_worker.schema_resolver import SchemaResolver

_RETRY_DELAY_SECONDS = 0.5
log = logging.getLogger(__name__)


def run_worker(settings: WorkerSettings, stop_event: threading.Event) -> None:
    """Label the input topics until `stop_event` is set or, with `settings.until_end`, the backfill is complete."""
    clock = SystemClock()
    lifecycle = Lifecycle(clock)
    with serve_probes(lifecycle.health, settings.metrics_host, settings.metrics_port):
        metrics_recorder = MetricsRecorder()
        components = _load_components(settings, stop_event, lifecycle.health)
        _run_sessions(settings, stop_event, components, lifecycle, metrics_recorder, clock)
    log.info("Stopped.")


def _run_sessions(
    settings: WorkerSettings,
    stop_event: threading.Event,
    components: LabellingComponents,
    lifecycle: Lifecycle,
    metrics_recorder: MetricsRecorder,
    clock: Clock,
) -> None:
    connector = KafkaConnector(settings)
    backfill = BackfillTracker(clock) if settings.until_end else None
    error_log = ThrottledLogger(log)
    while not stop_event.is_set():
        lifecycle.health.record_heartbeat()
        metrics_recorder.export_model_metrics(components.model_watcher.get_serving_models())
        try:
            with translate_fatal_errors(), ExitStack() as resources:
                if components.schema_resolver:
                    components.schema_resolver.start_session()
                connection = connector.open_connection(resources)
                session = Session(
                    settings,
                    connection=connection,
                    labeller=Labeller(settings, connection.topics, components, clock),
                    clock=clock,
                    stop_event=stop_event,
                    lifecycle=lifecycle,
                    metrics_recorder=metrics_recorder,
                    backfill=backfill,
                )
                resources.enter_context(closing(session))
                session.run()
        except TRANSIENT_ERRORS as error:
            if isinstance(error, WriteRejectedError):
                connector.inferred_topic_limits.update_from_error(error)
            if isinstance(error, KafkaError):
                metrics.RESTARTS.inc()
                error_log.warn(f"Restarting from the committed offsets: {error}")
            else:
                error_log.warn(f"Waiting: {error}")
            lifecycle.record_failure(error)
            clock.wait_for_event(stop_event, _RETRY_DELAY_SECONDS)


def _load_components(settings: WorkerSettings, stop_event: threading.Event, health: HealthState) -> LabellingComponents:
    """Load the models and kernels. If `stop_event` is set meanwhile, the models may be missing."""
    with health.report_compilation():
        compile_if_needed(stop_event, settings.has_subjects)
        model_watcher = ModelWatcher(settings)
        diagnostics = InputDiagnostics(settings)
        subjects = load_subjects(settings)
        metrics.SUBJECT_EVENTS.initialize_series(subjects.names if subjects else [], LABELS)
        schema_resolver = _create_schema_resolver(settings)
    second_opinion = _load_second_opinion(settings, stop_event, health) if settings.second_opinion else None
    threading.Thread(
        target=model_watcher.watch_store, args=[stop_event, second_opinion], name="model-watcher", daemon=True
    ).start()
    if serving := _wait_for_model(model_watcher, stop_event, health):
        if second_opinion:
            second_opinion.check_model(serving.current)  # ModelWatcher checks neither --model nor the starter.
        with health.report_compilation():
            warm_up_kernels(serving, settings.has_subjects)
    return LabellingComponents(
        model_watcher=model_watcher,
        subjects=subjects,
        second_opinion=second_opinion,
        schema_resolver=schema_resolver,
        diagnostics=diagnostics,
        batch_limits=BatchLimits(),
    )


def _create_schema_resolver(settings: WorkerSettings) -> SchemaResolver | None:
    if not settings.schema_registry_url:
        return None
    from moodwire_worker.schema_resolver import SchemaResolver  # Imported lazily, since it needs an extra.

    return SchemaResolver(settings)


def _load_second_opinion(
    settings: WorkerSettings, stop_event: threading.Event, health: HealthState
) -> SecondOpinion | None:
    """Load the transformer on another thread, since its download can exceed the liveness timeout."""
    health.mark_unready("loading the second opinion")
    future: Future[SecondOpinion | None] = Future()

    def load_transformer() -> None:
        try:
            future.set_result(load_second_opinion(settings))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=load_transformer, name="second-opinion-loader", daemon=True).start()
    while not future.done() and not stop_event.wait(0.05):
        health.record_heartbeat()
    second_opinion = future.result() if future.done() else None
    if second_opinion:
        log.info("Using %s as the second opinion for low-confidence texts.", second_opinion.version)
    return second_opinion


def _wait_for_model(
    model_watcher: ModelWatcher, stop_event: threading.Event, health: HealthState
) -> ServingModels | None:
    health.mark_unready("no model yet")
    while model_watcher.serving is None and not stop_event.wait(0.02):
        health.record_heartbeat()
        if model_watcher.fatal_error:
            raise model_watcher.fatal_error
    return model_watcher.serving
