apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [settings.yaml, workers.yaml, scaling.yaml, alert.yaml, retrain.yaml]
images: # Where you pushed the Dockerfile's two targets.
  - {name: moodwire, newName: registry.example.com/moodwire, newTag: 0.3.0}
  - {name: moodwire-trainer, newName: registry.example.com/moodwire-trainer, newTag: 0.3.0}
