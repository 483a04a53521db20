"""Local brokers that can be killed, suspended and restarted."""

from moodwire_cli.demo.local_broker import HOST, LocalBroker, find_free_port, generate_cluster_id
from tests.support.brokers import FAST_STARTUP_JAVA_OPTIONS

# These detect a failure in about three seconds, where the defaults take ten.
SHORT_TIMEOUTS = {
    "group.min.session.timeout.ms": 1000,
    # Longer than a broker takes to register again, for the reason below.
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 6000,
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 3000,
}
# Kafka 4.4 drops a transaction's marker for a partition without a leader, which blocks read_committed consumers.
# Fencing a cluster's only broker has that effect, so a single broker's session must outlast its suspension.
NO_BROKER_FENCING = {"broker.session.timeout.ms": 600_000}


class LocalCluster:
    def __init__(self, directory, size, properties=SHORT_TIMEOUTS):
        cluster_id = generate_cluster_id()
        ports = {node: (find_free_port(), find_free_port()) for node in range(1, size + 1)}
        min_in_sync_replicas = size // 2 + 1
        shared_properties = properties | {
            "controller.quorum.voters": ",".join(f"{node}@{HOST}:{port}" for node, (_, port) in ports.items()),
            "default.replication.factor": size,
            "min.insync.replicas": min_in_sync_replicas,
            "offsets.topic.replication.factor": size,
            "transaction.state.log.replication.factor": size,
            "transaction.state.log.min.isr": min_in_sync_replicas,
            "auto.create.topics.enable": "false",
        }
        self.brokers = {}
        for node, (port, controller_port) in ports.items():
            node_properties = {
                "node.id": node,
                "listeners": f"PLAINTEXT://{HOST}:{port},CONTROLLER://{HOST}:{controller_port}",
            }
            self.brokers[node] = LocalBroker(
                directory / str(node), port, shared_properties | node_properties, cluster_id, FAST_STARTUP_JAVA_OPTIONS
            )
        self.address = ",".join(broker.address for broker in self.brokers.values())

    def __enter__(self):
        try:
            self.start_brokers(*self.brokers.values())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for broker in self.brokers.values():
            broker.kill()

    def start_brokers(self, *brokers):
        for broker in brokers:
            broker.start()
        for broker in brokers:
            broker.wait_until_ready()
