"""Worker processes on a secured cluster."""

from tests.support.pipeline import generate_messages
from tests.system.security.cluster import PASSWORD, to_environment


def grant_pipeline_acls(cluster, pipeline, user):
    resources = [
        ("topic", pipeline.input_topic),
        ("topic", f"{pipeline.output_topic}*"),
        ("group", pipeline.output_topic),
    ]
    cluster.grant_acls(
        user, [("All", *name) for name in (*resources, ("transactional id", f"{pipeline.output_topic}.*"))]
    )


def test_wrong_password_stops_worker(cluster, pipeline):
    credentials = cluster.create_scram_user() | {"sasl_password": "s3cret-wrong"}
    worker = pipeline.start_worker(env=to_environment(credentials))
    assert worker.wait_for_exit() == 1
    assert f"rejected the password of user {credentials['sasl_username']}" in worker.log
    assert "s3cret" not in worker.log


def test_worker_survives_disconnect_and_password_rotation(cluster, pipeline, tmp_path):
    credentials = cluster.create_scram_user(listener="PROXIED")
    target = cluster.proxy.target
    grant_pipeline_acls(cluster, pipeline.create_topic(), credentials["sasl_username"])
    (file := tmp_path / "password").write_text(credentials.pop("sasl_password") + "\n", "utf-8")
    credentials |= {"bootstrap_servers": cluster.proxy.address, "client_option": "bootstrap_timeout_ms=2000"}
    cluster.proxy.drop_connections()
    worker = pipeline.start_worker("--sasl-password-file", file, "--model", "starter", env=to_environment(credentials))
    worker.wait_until(lambda: "no Kafka broker responds" in worker.request_path("/readyz")[1])
    cluster.proxy.target = target
    pipeline.produce(generate_messages(100))
    worker.wait_until_handled(100)

    file.write_text("s3cret-new")
    cluster.create_scram_user(credentials["sasl_username"], password="s3cret-new")
    cluster.proxy.drop_connections()  # The clients authenticate again, with the old password.
    cluster.proxy.target = target
    pipeline.produce(generate_messages(100, first_id=100))
    worker.wait_until_handled(200).stop()
    assert pipeline.wait_for_event_ids(200) == list(range(200))
    assert "s3cret" not in worker.log


def test_worker_waits_for_token_endpoint_and_renews_tokens(cluster, pipeline):
    credentials = cluster.create_oauth_client(token_lifetime_seconds=3)
    grant_pipeline_acls(cluster, pipeline.create_topic(), client := credentials["oauth_client_id"])
    cluster.token_endpoint.forced_responses[client] = (503, {})
    worker = pipeline.start_worker("--model", "starter", env=to_environment(credentials))
    worker.wait_until(lambda: "returned HTTP 503" in worker.request_path("/readyz")[1])
    del cluster.token_endpoint.forced_responses[client]
    request_count = len(cluster.token_endpoint.get_client_requests(client))
    worker.wait_until_ready().wait_until(
        lambda: len(cluster.token_endpoint.get_client_requests(client)) >= request_count + 3
    )
    pipeline.produce(generate_messages(100))
    worker.wait_until_handled(100)

    cluster.token_endpoint.secrets[client] = "revoked"
    assert worker.wait_for_exit() == 1
    assert "invalid_client" in worker.log
    assert pipeline.wait_for_event_ids(100) == list(range(100))
    assert not any(secret in worker.log for secret in (PASSWORD, *cluster.token_endpoint.tokens))
