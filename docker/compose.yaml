# See docs/deployment.md for the three commands that start this.
name: warptune

services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: warptune
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    networks: [storage]
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=warptune]
      interval: 5s
      retries: 12

  server:
    build: {context: .., dockerfile: docker/Dockerfile, target: server}
    restart: unless-stopped
    environment:
      WARPTUNE_DATABASE_URL: postgresql://warptune@database/warptune
      PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    networks: [default, storage]
    ports:
      - ${WARPTUNE_BIND:-127.0.0.1}:8000:8000
      - ${WARPTUNE_BIND:-127.0.0.1}:8786:8786
    depends_on:
      database: {condition: service_healthy}

  worker:
    # The target worker-torch adds PyTorch, for vendor times.
    build: {context: .., dockerfile: docker/Dockerfile, target: worker}
    restart: unless-stopped
    environment:
      WARPTUNE_SERVER: http://server:8000
      # The token crosses only this file's own network.
      WARPTUNE_ALLOW_HTTP: "1"
      WARPTUNE_TOKEN: ${WARPTUNE_WORKER_TOKEN:-}
    volumes:
      - build-cache:/var/lib/warptune
    depends_on:
      server: {condition: service_healthy}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

networks:
  # Workers cannot reach the database.
  storage: {internal: true}

volumes:
  database:
  build-cache:
