# A whole federation on one machine: docker compose up
# With statistics masked as well as updates: NUCFL_MASKED=1 docker compose up
# The run ends up in federation/runs. docs/deployment.md explains the variables.

x-participant: &participant
  image: nucfl:local
  pull_policy: never
  user: ${NUCFL_USER:-1000:1000}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    OMP_NUM_THREADS: ${NUCFL_THREADS:-1}
    PYTHONPATH: /config # for a model or loss of your own
  depends_on:
    provision:
      condition: service_completed_successfully

x-site: &site
  <<: *participant
  entrypoint: [sh, -ec]
  command:
    - |
      test "${NUCFL_MASKED:-0}" = 0 || terms="--set privacy.secure_aggregation=true --roster $$(cat /kit/roster.txt)"
      exec nucfl client /kit --data "/data/${NUCFL_DATA_FILE:-site.npz}" \
        --approve /config/experiment.toml --give-up-after 120 $$terms ${NUCFL_CLIENT_OPTIONS:-}

services:
  provision:
    image: nucfl:local
    pull_policy: build
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args:
        BASE: ${NUCFL_BASE:-python:3.11-slim}
        EXTRAS: ${NUCFL_EXTRAS:-}
        PIP_OPTIONS: ${NUCFL_PIP_OPTIONS:-}
    # Docker creates missing folders as root, so only root can hand them to the participants.
    user: root
    network_mode: none
    entrypoint: [sh, -ec]
    command:
      - |
        nucfl provision --server server:9092 --sites a,b,c --out /federation/kits
        if test "${NUCFL_MASKED:-0}" != 0; then
          # Here one container plays every operator. Real sites each make their own key.
          cd /federation/kits
          unset NUCFL_HOME_IS_MOUNT
          lines=$$(for site in a b c; do NUCFL_HOME=../homes/$$site nucfl identity $$site; done)
          pinned=$$(nucfl roster server $$lines)
          for site in a b c; do echo $$pinned > $$site/roster.txt; done
        fi
        python3 /deploy/demo.py /federation
        chown -R ${NUCFL_USER:-1000:1000} /federation
    volumes:
      - ./federation:/federation
      - ./deploy:/deploy:ro

  server:
    <<: *participant
    entrypoint: [sh, -ec]
    command:
      - |
        out=/runs/demo
        test "${NUCFL_MASKED:-0}" = 0 || out=/runs/masked masks=--set=privacy.secure_aggregation=true
        test -e $$out/checkpoint/server.safetensors && resume=--resume
        exec nucfl server /kit /config/experiment.toml --out $$out $$masks $$resume
    volumes:
      - ./federation/kits/server:/kit:ro
      - ./federation/config:/config:ro
      - ./federation/caches/server:/cache
      - ./federation/runs:/runs

  a:
    <<: *site
    volumes:
      - ./federation/kits/a:/kit
      - ./federation/homes/a:/nucfl-home
      - ./federation/caches/a:/cache
      - ./federation/data/a:/data:ro
      - ./federation/config:/config:ro

  b:
    <<: *site
    volumes:
      - ./federation/kits/b:/kit
      - ./federation/homes/b:/nucfl-home
      - ./federation/caches/b:/cache
      - ./federation/data/b:/data:ro
      - ./federation/config:/config:ro

  c:
    <<: *site
    volumes:
      - ./federation/kits/c:/kit
      - ./federation/homes/c:/nucfl-home
      - ./federation/caches/c:/cache
      - ./federation/data/c:/data:ro
      - ./federation/config:/config:ro

networks:
  default:
    internal: true
