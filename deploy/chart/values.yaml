image:
  # Build it from deploy/Dockerfile, add your agent, and push it where the cluster can pull it.
  repository: a2ad
  # The chart's appVersion if empty.
  tag: ""
imagePullSecrets: []

replicas: 2

# Whether an upgrade stops every old replica before it starts a new one. `helm upgrade` does that by itself
# when the stored format changes. Set this for such an upgrade if the chart is rendered without the cluster.
stopOldReplicasFirst: false

# An existing Secret whose key holds the postgres:// URL.
database:
  secret: a2ad
  key: database-url

# An existing Secret whose key holds lines of `caller key`. With no name, `args` must say who may call.
apiKeys:
  secret: a2ad
  key: api-keys

# More flags for `a2ad serve`, such as the agent. With no agent and no workers it serves the demo agent.
args: []
# More container variables, as Kubernetes writes them. Use `valueFrom` for secrets.
env: []
# More volumes and their mounts, for a config file, a signing key or the database's CA.
volumes: []
volumeMounts: []

# What the agent card tells clients to call. The Service's name inside the cluster if empty.
publicUrl: ""
# How long running turns may go on after SIGTERM. The pod's grace period follows from it.
drainSeconds: 25
# gRPC clients stay on one replica until their connection ends.
maxConnectionAge: 5m

service:
  port: 50051
  # Empty leaves the protocol to the mesh's detection.
  appProtocol: kubernetes.io/h2c

podAnnotations: {}
resources:
  requests:
    cpu: 100m
    memory: 128Mi

# The console and the admin service, on the pod's port 50052. The Service never has this port.
admin:
  enabled: false
  # The callers that may use it, such as key:root.
  operators: []
  # Loopback is enough for `kubectl port-forward`. "[::]" opens the port to other pods.
  host: 127.0.0.1

# A second Deployment, of remote workers that connect to the Service.
workers:
  enabled: false
  replicas: 2
  # A whole reference, with its tag. The server's image if empty.
  image: ""
  # Replaces the image's entry point, as in [python, /opt/shout.py].
  command: []
  # An existing Secret whose key holds the workers' API key alone. With no name, they send none.
  apiKey:
    secret: a2ad
    key: worker-key
  # The caller that this key belongs to, which the chart allows as a worker of the default agent.
  caller: key:fleet
  # A named agent to work for instead. Its table in your config file must then have `allow-worker`.
  agent: ""
  # How long a worker has to finish its turns after SIGTERM.
  gracePeriodSeconds: 300
  # These are as for the server, whose own values the workers do not inherit.
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  resources:
    requests:
      cpu: 100m
      memory: 128Mi
