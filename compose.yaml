# CPU, on port 8000:  docker compose up --build
# GPU, on port 8001:  docker compose --profile gpu up --build lrn-gpu
# A caller with the server as its sidecar:  docker compose --profile sidecar up --build caller
name: lrn

x-server: &server
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["cache:/var/cache/lrn"]
  # Half of this becomes the budget for requests.
  mem_limit: 2g
  # Longer than LRN_SHUTDOWN_TIMEOUT_SECONDS.
  stop_grace_period: 30s
  restart: unless-stopped
  environment:
    # No value: it is passed on only if set, because the server refuses an empty key.
    LRN_API_KEY:

services:
  lrn:
    <<: *server
    image: lrn-service:cpu
    build: { context: ., target: cpu }
    ports: ["127.0.0.1:8000:8000"]

  lrn-gpu:
    <<: *server
    profiles: [gpu]
    image: lrn-service:cuda
    build: { context: ., target: cuda }
    ports: ["127.0.0.1:8001:8000"]
    mem_limit: 4g
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

  sidecar:
    <<: *server
    profiles: [sidecar]
    image: lrn-service:cpu
    build: { context: ., target: cpu }
    network_mode: none
    volumes: ["cache:/var/cache/lrn", "shared:/dev/shm"]
    environment:
      LRN_SHARED_MEMORY: "true"
      LRN_UDS: /dev/shm/lrn.sock

  # It must be the sidecar's user, because only its owner can open a region's file.
  caller:
    profiles: [sidecar]
    image: lrn-service:cpu
    command: [python, /app/caller.py]
    volumes: ["./deploy/sidecar/caller.py:/app/caller.py:ro", "shared:/dev/shm"]
    network_mode: none
    init: true
    environment:
      LRN_UDS: /dev/shm/lrn.sock
    depends_on:
      sidecar: { condition: service_healthy }

volumes:
  cache:
  # A container's own /dev/shm is made anew when it restarts, which would cut the caller off.
  shared:
    driver_opts: { type: tmpfs, device: tmpfs, o: "size=1g,mode=1777" }
