# From the top of the repository: docker build -f deploy/Dockerfile -t stoke .
FROM golang:1.26-bookworm AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG VERSION=dev
RUN make build VERSION=$VERSION

# The binary needs glibc, to load NVIDIA's libraries at run time.
FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates fuse3 && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/bin/stoke /src/bin/stoke-launcher /usr/local/bin/
ENTRYPOINT ["stoke"]
