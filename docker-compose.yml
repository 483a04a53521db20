# The whole pipeline on one machine, with the dashboard at http://localhost:3000. See docs/deployment.md.
name: moodwire

x-moodwire: &moodwire
  build: {context: ., target: worker}
  environment:
    MOODWIRE_BOOTSTRAP_SERVERS: kafka:19092
    MOODWIRE_SCHEMA_REGISTRY_URL: ${SCHEMA_REGISTRY_URL:-}
  depends_on:
    kafka: {condition: service_healthy}
  restart: unless-stopped
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      CLUSTER_ID: TW9vZHdpcmVDb21wb3NlMQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://0.0.0.0:19092,HOST://0.0.0.0:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_NUM_PARTITIONS: 8 # The most workers that can share the input.
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 2
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_NUM_PARTITIONS: 2
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck: # Kafka opens this port once it can serve.
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/19092"]
      interval: 3s
      start_period: 2m

  registry: # Only with --profile registry. See docs/messages.md.
    image: confluentinc/cp-schema-registry:8.0.0
    profiles: [registry]
    restart: unless-stopped
    ports: ["127.0.0.1:8081:8081"]
    depends_on:
      kafka: {condition: service_healthy}
    environment:
      SCHEMA_REGISTRY_HOST_NAME: registry
      SCHEMA_REGISTRY_LISTENERS: http://0.0.0.0:8081
      SCHEMA_REGISTRY_KAFKASTORE_BOOTSTRAP_SERVERS: kafka:19092

  feed: # The sample posts over and over, five a second.
    <<: *moodwire
    volumes: ["./cli/moodwire_cli/sample/posts.jsonl:/posts.jsonl:ro"]
    entrypoint: [sh, -c]
    command:
      - while cat /posts.jsonl; do :; done | while read -r post; do printf '%s\n' "$$post"; sleep 0.2; done | moodwire feed -

  trainer: # Nothing waits for it: workers begin with the starter model, and swap in what passes the gate.
    <<: *moodwire
    build: {context: ., target: trainer}
    restart: "no"
    tmpfs: ["/tmp:mode=1777"]
    volumes:
      - type: bind
        source: ${TRAINING_DATA:-./cli/moodwire_cli/sample/labelled.jsonl}
        target: /data
        read_only: true
        bind: {create_host_path: false}
    command: [train, /data, --from, starter, --publish]

  worker:
    <<: *moodwire
    command: [worker]
    environment:
      MOODWIRE_BOOTSTRAP_SERVERS: kafka:19092
      MOODWIRE_SCHEMA_REGISTRY_URL: ${SCHEMA_REGISTRY_URL:-}
      MOODWIRE_SUBJECT: voltaro; brimble; battery=battery,charge,charger,range
    tmpfs: ["/tmp:mode=1777"] # Protobuf schemas are compiled there.
    deploy: {replicas: 2}
    stop_grace_period: 30s
    healthcheck: &readiness
      test: [CMD, python, -c, "import urllib.request as http; http.urlopen('http://127.0.0.1:9464/readyz')"]
      interval: 10s
      start_period: 1m

  alert: # Without WEBHOOK_URL, it prints the alerts in its log. See docs/alerts.md.
    <<: *moodwire
    build: {context: ., target: trainer}
    command: [alert]
    environment:
      MOODWIRE_BOOTSTRAP_SERVERS: kafka:19092
      MOODWIRE_SCHEMA_REGISTRY_URL: ${SCHEMA_REGISTRY_URL:-}
      MOODWIRE_WEBHOOK_URL: ${WEBHOOK_URL:-}
    tmpfs: ["/tmp:mode=1777"]
    stop_grace_period: 30s
    healthcheck: *readiness

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.3.1
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/grafana/datasource.yml:/etc/grafana/provisioning/datasources/moodwire.yml:ro
      - ./monitoring/grafana/provider.yml:/etc/grafana/provisioning/dashboards/moodwire.yml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/moodwire.json:ro
    environment: # Anyone on this machine may look; nobody can log in with the default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/moodwire.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"

volumes:
  kafka:
  prometheus:
