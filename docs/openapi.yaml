openapi: 3.1.0
info:
  title: Stoke
  version: "1"
  description: |
    Routes tagged `node` are served on a daemon's Unix socket. A model is named by its path under the mount.
    A request body may have 64 KiB, and no field that is not listed here. Fields of answers are only ever added.
paths:
  /healthz:
    get: {tags: [node], summary: The server is alive., responses: {"200": {description: It is.}}}
  /readyz:
    get: {tags: [node], summary: The server is ready., responses: {"200": {description: It is.}}}
  /v1/status:
    get:
      tags: [node]
      summary: The node's totals and transfers.
      responses:
        "200": {description: The status., content: {application/json: {schema: {$ref: "#/components/schemas/Status"}}}}
  /v1/models:
    get:
      tags: [node]
      summary: What is cached or pinned. With `model`, that one even if it is not cached, and the cached ones under it.
      parameters: [{name: model, in: query, schema: {type: string}}]
      responses:
        "200": {description: The models., content: {application/json: {schema: {$ref: "#/components/schemas/Models"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/files:
    get:
      tags: [node]
      summary: The files of a model's checkpoint, weights first.
      parameters: [{name: model, in: query, required: true, schema: {type: string}}]
      responses:
        "200": {description: The files., content: {application/json: {schema: {$ref: "#/components/schemas/Files"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/fetches:
    get:
      tags: [node]
      summary: The latest 8,192 ranges that were fetched.
      responses:
        "200": {description: The ranges., content: {application/json: {schema: {$ref: "#/components/schemas/Fetches"}}}}
  /v1/pull:
    post:
      tags: [node]
      summary: Mirror a checkpoint. Closing the connection ends the pull.
      requestBody: {$ref: "#/components/requestBodies/Model"}
      responses:
        "200":
          description: A line of progress at a time. The last has `done` or `error`.
          content: {application/x-ndjson: {schema: {$ref: "#/components/schemas/PullEvent"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/pin:
    post:
      tags: [node]
      summary: Protect a checkpoint from eviction, without fetching it.
      requestBody: {$ref: "#/components/requestBodies/Model"}
      responses: {"200": {$ref: "#/components/responses/Model"}, default: {$ref: "#/components/responses/Error"}}
  /v1/unpin:
    post:
      tags: [node]
      summary: Release a model's pins.
      requestBody: {$ref: "#/components/requestBodies/Model"}
      responses: {"200": {$ref: "#/components/responses/Model"}, default: {$ref: "#/components/responses/Error"}}
  /v1/drop-pages:
    post:
      tags: [node]
      summary: Remove a checkpoint from the page cache. It stays on disk.
      requestBody: {$ref: "#/components/requestBodies/Model"}
      responses: {"200": {$ref: "#/components/responses/Model"}, default: {$ref: "#/components/responses/Error"}}
  /v1/evict:
    post:
      tags: [node]
      summary: Remove a model from the cache.
      requestBody: {$ref: "#/components/requestBodies/Model"}
      responses:
        "200": {description: It is gone., content: {application/json: {schema: {$ref: "#/components/schemas/Evicted"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/verify:
    post:
      tags: [node]
      summary: Hash a model's cached bytes again, or every model's, and repair them.
      requestBody: {$ref: "#/components/requestBodies/Model"}
      responses:
        "200": {description: What was found., content: {application/json: {schema: {$ref: "#/components/schemas/Verified"}}}}
        default: {$ref: "#/components/responses/Error"}
components:
  requestBodies:
    Model: {content: {application/json: {schema: {$ref: "#/components/schemas/ModelRequest"}}}}
  responses:
    Model: {description: The model now., content: {application/json: {schema: {$ref: "#/components/schemas/Model"}}}}
    Error:
      description: 400 malformed or ambiguous, 404 unknown, 409 pinned or in use, 413 too large, 502 the source failed, 507 it cannot fit.
      content: {application/json: {schema: {$ref: "#/components/schemas/Error"}}}
  schemas:
    Error:
      properties: {error: {type: string, description: "What happened, and what to do."}}
    Tier: {enum: [gpu, memory, disk, partial, none]}
    ModelRequest:
      properties:
        model: {type: string}
        all: {type: boolean, description: Pull and pin the whole folder.}
        pin: {type: boolean, description: Pin what is pulled.}
        to: {$ref: "#/components/schemas/Tier"}
    Model:
      properties:
        model: {type: string}
        revision: {type: string, pattern: "^[0-9a-f]{40}$"}
        tier: {$ref: "#/components/schemas/Tier"}
        total_bytes: {type: integer}
        cached_bytes: {type: integer}
        pinned: {type: boolean}
        checkpoint: {type: string, description: Absent for the whole folder.}
        open_files: {type: integer}
        fetching: {type: boolean}
        outdated: {type: boolean}
        last_used: {type: string, format: date-time}
    Models:
      properties: {models: {type: array, items: {$ref: "#/components/schemas/Model"}}}
    PullEvent:
      $ref: "#/components/schemas/Model"
      properties: {done: {type: boolean}, error: {type: string}}
    Evicted:
      $ref: "#/components/schemas/Model"
      properties: {freed_bytes: {type: integer}}
    Files:
      $ref: "#/components/schemas/Model"
      properties:
        dir: {type: string, description: The folder under the mount that the paths are relative to.}
        files:
          type: array
          items: {properties: {path: {type: string}, bytes: {type: integer}, role: {enum: [weights, index, other]}}}
    Fetches:
      properties:
        fetches:
          type: array
          items:
            properties:
              path: {type: string}
              offset: {type: integer}
              bytes: {type: integer}
              start: {type: string, format: date-time}
              end: {type: string, format: date-time}
    Verified:
      properties:
        sound: {type: boolean}
        models:
          type: array
          items:
            properties:
              model: {type: string}
              revision: {type: string}
              checked_bytes: {type: integer}
              damaged_bytes: {type: integer}
              error: {type: string}
    Status:
      properties:
        node: {type: string}
        version: {type: string}
        pid: {type: integer}
        started: {type: string, format: date-time}
        sources: {type: array, items: {properties: {name: {type: string}, url: {type: string}}}}
        mount: {properties: {path: {type: string}, mode: {enum: [passthrough, fuse]}, reason: {type: string}}}
        cache:
          properties:
            dir: {type: string}
            limit_bytes: {type: integer}
            used_bytes: {type: integer}
            models: {type: integer}
            pinned: {type: integer}
        origin:
          properties:
            requests: {type: integer}
            bytes: {type: integer}
            retries: {type: integer}
            hedges: {type: integer}
            in_flight: {type: integer}
            connections: {type: integer}
            bytes_per_second: {type: number}
        transfers: {type: array, items: {$ref: "#/components/schemas/Model"}}
