import socket

from moodwire_cli.demo.local_broker import HOST, LocalBroker, find_free_port


def test_free_ports_are_distinct_and_bindable():
    ports = [find_free_port() for _ in range(500)]
    assert len(set(ports)) == len(ports)
    socket.create_server((HOST, ports[0])).close()


def test_failure_error_quotes_root_cause(tmp_path):
    broker = LocalBroker(tmp_path)
    broker.log_path.write_text(
        "java.lang.RuntimeException: Unable to start acceptor\n\tat kafka.network.Acceptor.start\n"
        "Caused by: java.net.BindException: Address already in use\n\tat sun.nio.ch.Net.bind\n"
        "INFO event unable to start processing because of RejectedExecutionException\n"
    )
    assert "BindException: Address already in use" in str(broker.create_failure_error())
