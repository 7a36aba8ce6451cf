# The service and an example worker on one store: docker compose up --detach --wait
name: tensorwell

x-container: &container
  image: tensorwell
  pull_policy: never
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # A tensor's memory counts against the container that allocated it, so each needs room for all.
  mem_limit: 3g

services:
  tensorwell:
    <<: *container
    build: ..
    # Restore into an empty store, serve until told to stop, and back up. A failure ends it there.
    command:
      - sh
      - -ec
      - |
        trap exit TERM INT
        tensorwell restore --if-empty --dir "$$TENSORWELL_DIR" /var/backups/tensorwell
        tensorwell serve &
        trap 'kill $$!' TERM INT
        wait $$! || wait $$! # a signal ends the first wait
        exec tensorwell backup --dir "$$TENSORWELL_DIR" /var/backups/tensorwell
    stop_grace_period: 300s # 25 s for requests, and the rest for the backup
    environment:
      TENSORWELL_CAPACITY: 2GiB # at most 9/10 of the volume's size and 3/4 of mem_limit
      TENSORWELL_TOKEN: ${TENSORWELL_TOKEN:-} # if empty, the service makes one
    ports: ["127.0.0.1:8470:8470"]
    volumes: ["store:/dev/shm/tensorwell", "backup:/var/backups/tensorwell"]

  worker:
    <<: *container
    command: [python, /example/worker.py]
    stop_grace_period: 10s # without one, podman kills it at once
    environment:
      TENSORWELL_URL: http://tensorwell:8470
    volumes:
      - store:/dev/shm/tensorwell
      - ./worker:/example:ro,z
    tmpfs: [/tmp] # records wait here until their group is put
    healthcheck:
      disable: true # the image's check is the service's
    depends_on:
      tensorwell:
        condition: service_healthy

volumes:
  backup:
  # It keeps its contents for as long as any running container has it mounted.
  store:
    driver_opts:
      type: tmpfs
      device: tmpfs
      o: size=2560m,uid=10001,gid=10001,mode=2770
