# Read by the workers, the alert and the retrain job. scaling.yaml repeats these three values.
apiVersion: v1
kind: ConfigMap
metadata:
  name: moodwire
data:
  MOODWIRE_BOOTSTRAP_SERVERS: kafka.kafka.svc:9092
  MOODWIRE_INPUT_TOPIC: posts
  MOODWIRE_OUTPUT_TOPIC: sentiment
