openapi: 3.1.0
info:
  title: Stoke
  version: "1"
  description: |
    Routes tagged `node` are served on a daemon's Unix socket, `listen` on its TCP address, and `hints` by the hint service.
    Over TCP they need a bearer token, unless their `security` is empty: the cluster's for `hints` and for peers, and otherwise any with the role.
    A GET, an attach, a lease's declare and the routes of `stoke run` need a reader, and any other POST an operator; see tenants.md.
    A model is named by its path under the mount.
    A request body may have 64 KiB, and no field that is not listed here; limits.md has all the limits. Fields of answers are only ever added.
security: [{token: []}]
paths:
  /healthz:
    get: {tags: [node, listen, hints], security: [], summary: The server is alive., responses: {"200": {description: It is.}}}
  /readyz:
    get: {tags: [node, listen, hints], security: [], summary: The server is ready., responses: {"200": {description: It is.}}}
  /metrics:
    get: {tags: [node, listen, hints], security: [], summary: Prometheus metrics., responses: {"200": {description: The text format.}}}
  /:
    get: {tags: [node, listen, hints], security: [], summary: The status page., responses: {"200": {description: HTML that holds no data.}}}
  /v1/usage:
    get:
      tags: [node, listen]
      summary: What each tenant has used, on the days given in UTC.
      parameters:
        - {name: since, in: query, schema: {type: string, format: date}}
        - {name: until, in: query, schema: {type: string, format: date}}
        - {name: daily, in: query, schema: {type: boolean}}
      responses:
        "200": {description: The totals., content: {application/json: {schema: {$ref: "#/components/schemas/Usage"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/status:
    get:
      tags: [node, listen]
      summary: The node's totals and transfers.
      responses:
        "200": {description: The status., content: {application/json: {schema: {$ref: "#/components/schemas/Status"}}}}
  /v1/models:
    get:
      tags: [node, listen]
      summary: What is cached or pinned. With `model`, that one even if it is not cached, and the cached ones under it.
      parameters: [{name: model, in: query, schema: {type: string}}, {name: blocks, in: query, schema: {type: boolean}}]
      responses:
        "200": {description: The models., content: {application/json: {schema: {$ref: "#/components/schemas/Models"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/contents:
    get:
      tags: [node, listen]
      summary: Every cached revision, checkpoint and start cache, and the disk that each takes.
      responses:
        "200": {description: All of it., content: {application/json: {schema: {$ref: "#/components/schemas/Contents"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/files:
    get:
      tags: [node, listen]
      summary: The files of a model's checkpoint, weights first.
      parameters: [{name: model, in: query, required: true, schema: {type: string}}]
      responses:
        "200": {description: The files., content: {application/json: {schema: {$ref: "#/components/schemas/Files"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/fetches:
    get:
      tags: [node, listen]
      summary: The latest 8,192 ranges that were fetched.
      responses:
        "200": {description: The ranges., content: {application/json: {schema: {$ref: "#/components/schemas/Fetches"}}}}
  /v1/pull:
    post:
      tags: [node, listen]
      summary: Mirror a model; see models.md. Closing the connection ends the pull.
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/PullRequest"}}}}
      responses:
        "200":
          description: A line of progress at a time. The last has `done` or `error`.
          content: {application/x-ndjson: {schema: {$ref: "#/components/schemas/PullEvent"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/pin:
    post:
      tags: [node, listen]
      summary: Protect a checkpoint from eviction, without fetching it.
      requestBody: {$ref: "#/components/requestBodies/Model"}
      responses: {"200": {$ref: "#/components/responses/Model"}, default: {$ref: "#/components/responses/Error"}}
  /v1/unpin:
    post:
      tags: [node, listen]
      summary: Release a model's pins.
      requestBody: {$ref: "#/components/requestBodies/Model"}
      responses: {"200": {$ref: "#/components/responses/Model"}, default: {$ref: "#/components/responses/Error"}}
  /v1/drop-pages:
    post:
      tags: [node, listen]
      summary: Remove a checkpoint from the page cache. It stays on disk.
      requestBody: {$ref: "#/components/requestBodies/Model"}
      responses: {"200": {$ref: "#/components/responses/Model"}, default: {$ref: "#/components/responses/Error"}}
  /v1/evict:
    post:
      tags: [node, listen]
      summary: Remove a model from the cache.
      requestBody: {$ref: "#/components/requestBodies/Model"}
      responses:
        "200": {description: It is gone., content: {application/json: {schema: {$ref: "#/components/schemas/Evicted"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/use:
    post:
      tags: [node, listen, hints]
      summary: Make a plain name mean one revision. A daemon answers once it has it, and no load keeps the name at another. The hint service answers at once, or with 412 if no node has all of it.
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/UseRequest"}}}}
      responses:
        "200": {description: A daemon's is a Model., content: {application/json: {schema: {anyOf: [{$ref: "#/components/schemas/Model"}, {$ref: "#/components/schemas/Choice"}]}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/prune:
    post:
      tags: [node, listen]
      summary: Evict outdated revisions, and what has lain unused.
      requestBody: {content: {application/json: {schema: {properties: {unused_seconds: {type: number}, dry_run: {type: boolean}}}}}}
      responses:
        "200": {description: What went., content: {application/json: {schema: {$ref: "#/components/schemas/Pruned"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/drain:
    post:
      tags: [node, listen]
      summary: Leave placement, and have others copy what only this node has.
      requestBody: {content: {application/json: {schema: {properties: {undo: {type: boolean}}}}}}
      responses:
        "200": {description: Look at `safe`., content: {application/json: {schema: {$ref: "#/components/schemas/Drained"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/starts:
    get:
      tags: [node, listen]
      summary: Recent starts, and where their time went.
      parameters:
        - {name: model, in: query, schema: {type: string}}
        - {name: limit, in: query, schema: {type: integer}}
      responses:
        "200": {description: The latest first., content: {application/json: {schema: {properties: {starts: {type: array, items: {$ref: "#/components/schemas/Start"}}}}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/verify:
    post:
      tags: [node, listen]
      summary: Hash a model's cached bytes again, or every model's, and repair them.
      requestBody: {$ref: "#/components/requestBodies/Model"}
      responses:
        "200": {description: What was found., content: {application/json: {schema: {$ref: "#/components/schemas/Verified"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/gpu:
    get: {tags: [node, listen], summary: "The GPUs, and what is resident.", responses: {"200": {$ref: "#/components/responses/Residents"}}}
  /v1/gpu/load:
    post:
      tags: [node, listen]
      summary: Make a model resident.
      requestBody: {$ref: "#/components/requestBodies/Resident"}
      responses: {"200": {$ref: "#/components/responses/Resident"}, default: {$ref: "#/components/responses/Error"}}
  /v1/gpu/unload:
    post:
      tags: [node, listen]
      summary: Free a model's arenas. The answer lists them.
      requestBody: {$ref: "#/components/requestBodies/Resident"}
      responses: {"200": {$ref: "#/components/responses/Residents"}, default: {$ref: "#/components/responses/Error"}}
  /v1/gpu/declare:
    post:
      tags: [node]
      summary: Count a model as resident for as long as the process `pid` lives.
      requestBody: {$ref: "#/components/requestBodies/Resident"}
      responses: {"200": {$ref: "#/components/responses/Resident"}, default: {$ref: "#/components/responses/Error"}}
  /v1/attach:
    post:
      tags: [node]
      summary: Lease an arena, and load it first if need be.
      requestBody: {$ref: "#/components/requestBodies/Resident"}
      responses: {"200": {$ref: "#/components/responses/Arena"}, default: {$ref: "#/components/responses/Error"}}
  /v1/publish:
    post:
      tags: [node]
      summary: Lease an empty arena for `tensors`. The request may have 32 MiB, and 150,000 tensors.
      description: Write them, then send the line `commit` on the connection. The answer is the line `{}`, or an Error.
      requestBody: {$ref: "#/components/requestBodies/Resident"}
      responses: {"200": {$ref: "#/components/responses/Arena"}, default: {$ref: "#/components/responses/Error"}}
  /v1/declare:
    post:
      tags: [node]
      summary: Count a model as resident for as long as the connection lasts. No descriptor comes.
      requestBody: {$ref: "#/components/requestBodies/Resident"}
      responses: {"200": {$ref: "#/components/responses/Arena"}, default: {$ref: "#/components/responses/Error"}}
  /v1/run:
    post:
      tags: [node]
      summary: Declare an engine's start, which begins its fetch. The name keeps its revision for as long as the connection lasts.
      description: To have the start's time counted in placement, send the line `ready warm` or `ready cold` on the connection.
      requestBody: {$ref: "#/components/requestBodies/Run"}
      responses:
        "200": {description: The start., content: {application/json: {schema: {$ref: "#/components/schemas/Run"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/start-cache/restore:
    post:
      tags: [node]
      summary: The caller's start cache, from this node or a peer; see start.md. A miss is a 404.
      requestBody: {$ref: "#/components/requestBodies/Run"}
      responses:
        "200":
          description: A tar file. If it ends before its Content-Length, it was damaged, and none of it may be used.
          headers:
            Stoke-Start-Cache: {description: "JSON with its `generation`, and the `peer` that it has just come from.", schema: {type: string}}
        default: {$ref: "#/components/responses/Error"}
  /v1/start-cache/save:
    post:
      tags: [node]
      summary: Replace the caller's start cache. A 409 means that another replica is at it.
      parameters:
        - {name: model, in: query, required: true, schema: {type: string}}
        - {name: key, in: query, schema: {type: string}}
        - {name: sha256, in: query, required: true, schema: {type: string}}
        - {name: generation, in: query, required: true, schema: {type: integer, minimum: 1}}
        - {name: program, in: query, schema: {type: string}}
      requestBody:
        description: With a Content-Length. Folders, files and relative links that stay inside, depth first, and siblings by name.
        content: {application/x-tar: {}}
      responses:
        "200": {description: It is on the disk., content: {application/json: {schema: {$ref: "#/components/schemas/StartCache"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/blocks:
    get:
      tags: [listen]
      summary: Whole 1 MiB blocks of a file, at most 8, for a peer.
      parameters:
        - {name: model, in: query, required: true, schema: {type: string}}
        - {name: revision, in: query, required: true, schema: {type: string}}
        - {name: file, in: query, required: true, schema: {type: string}}
        - {name: size, in: query, required: true, schema: {type: integer}}
        - {name: offset, in: query, required: true, schema: {type: integer}}
        - {name: bytes, in: query, required: true, schema: {type: integer}}
        - {name: fill, in: query, description: Wait for blocks of a file that the node is fetching., schema: {type: integer}}
      responses:
        "200": {description: "For each block the byte 1, its xxhash (8 bytes, little-endian) and its bytes. A byte 0 between them means wait."}
        default: {$ref: "#/components/responses/Error"}
  /v1/manifest:
    get:
      tags: [listen]
      summary: A revision's files, for a peer.
      parameters:
        - {name: model, in: query, required: true, schema: {type: string}}
        - {name: revision, in: query, required: true, schema: {type: string}}
      responses:
        "200": {description: The manifest., content: {application/json: {schema: {properties: {name: {type: string}, revision: {type: string}, dir: {type: string}, files: {type: array}}}}}}
        default: {$ref: "#/components/responses/Error"}
  /api/models/{repo}/revision/{revision}:
    parameters:
      - &id {name: repo, in: path, required: true, description: NAME or ORG/NAME., schema: {type: string}}
      - &revision {name: revision, in: path, required: true, schema: {type: string}}
    get:
      tags: [listen]
      summary: A repo's commit and files, as the Hub gives them. Without /revision/…, those of main. The Hub's routes refuse the cluster's token.
      parameters: [{name: blobs, in: query, schema: {type: boolean}}]
      responses: {"200": {description: "Has id, sha and siblings."}, default: {$ref: "#/components/responses/HubError"}}
  /api/models/{repo}/tree/{revision}/{path}:
    parameters: &file [*id, *revision, {name: path, in: path, required: true, schema: {type: string}}]
    get:
      tags: [listen]
      summary: The entries of a folder, whose path may be left out, in pages. Link names the next.
      parameters:
        - {name: recursive, in: query, schema: {type: boolean}}
        - {name: expand, in: query, schema: {type: boolean}}
        - {name: cursor, in: query, schema: {type: string}}
      responses: {"200": {description: "Each has type, path, size and oid."}, default: {$ref: "#/components/responses/HubError"}}
  /api/whoami-v2:
    get:
      tags: [listen]
      summary: The token's tenant.
      responses: &hub {"200": {description: As the Hub gives it.}, default: {$ref: "#/components/responses/HubError"}}
  /api/models/{repo}/refs:
    parameters: [*id]
    get: {tags: [listen], summary: The commit of main., responses: *hub}
  /api/models/{repo}/auth-check:
    parameters: [*id]
    get: {tags: [listen], summary: "Whether the token may read the repo. With /write, 403.", responses: *hub}
  /api/models/{repo}/commits/{revision}:
    parameters: [*id, *revision]
    get: {tags: [listen], summary: That one commit., responses: *hub}
  /api/models/{repo}/paths-info/{revision}:
    parameters: [*id, *revision]
    post: {tags: [listen], summary: "The entries of up to 1,000 paths, from a form or JSON of up to 1 MiB.", responses: *hub}
  /{repo}/resolve/{revision}/{path}:
    parameters: *file
    head:
      tags: [listen]
      summary: A file's ETag, size and X-Repo-Commit.
      responses: {"200": {description: It exists.}, default: {$ref: "#/components/responses/HubError"}}
    get:
      tags: [listen]
      summary: A file, or one Range of it.
      responses: {"200": {description: All of it.}, "206": {description: The range.}, default: {$ref: "#/components/responses/HubError"}}
  /v1/fleet:
    get:
      tags: [hints]
      summary: The 100 most widely held models on the first 100 nodes, of those whose names hold these texts.
      parameters:
        - {name: model, in: query, schema: {type: string}}
        - {name: node, in: query, schema: {type: string}}
        - {name: offset, in: query, description: The models to pass over., schema: {type: integer}}
        - {name: revisions, in: query, description: Also give each revision's holders., schema: {type: boolean}}
      responses:
        "200": {description: Their tiers., content: {application/json: {schema: {$ref: "#/components/schemas/Fleet"}}}}
  /v1/locality:
    get:
      tags: [hints]
      summary: Live nodes, soonest ready first.
      parameters:
        - {name: model, in: query, required: true, schema: {type: string}}
        - {name: limit, in: query, description: 0 is all., schema: {type: integer, default: 20}}
      responses: {"200": {$ref: "#/components/responses/Locality"}, default: {$ref: "#/components/responses/Error"}}
  /v1/place:
    post:
      tags: [hints]
      summary: Choose nodes and GPUs for replicas.
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/PlaceRequest"}}}}
      responses:
        "200": {description: Those that fit., content: {application/json: {schema: {$ref: "#/components/schemas/Placements"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/prewarm:
    post:
      tags: [hints]
      summary: Have nodes start to pull a model. The answer names them, and has fewer if too few have room.
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/PrewarmRequest"}}}}
      responses: {"200": {$ref: "#/components/responses/Locality"}, default: {$ref: "#/components/responses/Error"}}
  /v1/tasks:
    get:
      tags: [hints]
      summary: How each live node has fared with a task. For its first 2 s the service answers 503.
      parameters:
        - {name: id, in: query, schema: {type: string}}
      responses:
        "200": {description: One that has not heard of it has no state., content: {application/json: {schema: {properties: {nodes: {type: array, items: {$ref: "#/components/schemas/NodeTask"}}}}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/choices:
    get:
      tags: [hints]
      summary: What `stoke use` has chosen for the fleet.
      responses:
        "200": {description: The oldest first., content: {application/json: {schema: {properties: {choices: {type: array, items: {$ref: "#/components/schemas/Choice"}}}}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/report:
    post:
      tags: [hints]
      summary: A node's state. It may have 8 MiB, and fields that are not known.
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/Report"}}}}
      responses:
        "200": {description: Orders for it., content: {application/json: {schema: {$ref: "#/components/schemas/ReportAnswer"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/peers:
    post:
      tags: [hints]
      summary: Say that a node is fetching a revision, and get those that it can fill from.
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/PeersRequest"}}}}
      responses:
        "200": {description: The peers., content: {application/json: {schema: {$ref: "#/components/schemas/Peers"}}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/start-cache/find:
    post:
      tags: [hints]
      summary: The latest saving of a start cache on the other nodes, and some that have it.
      requestBody: {content: {application/json: {schema: {properties: {node: {type: string}, model: {type: string}, id: {type: string}}}}}}
      responses:
        "200":
          description: It has no peers if there is none.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Peers", properties: {start_cache: {$ref: "#/components/schemas/StartCache"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/extender/prioritize:
    post:
      tags: [hints]
      security: []
      summary: Takes kube-scheduler's ExtenderArgs.
      responses: {"200": {description: A HostPriorityList.}, default: {$ref: "#/components/responses/Error"}}
  /v1/webhook/pods:
    post:
      tags: [hints]
      security: []
      summary: Takes an AdmissionReview, at --webhook-listen.
      responses: {"200": {description: One that allows the pod.}, default: {$ref: "#/components/responses/Error"}}
components:
  securitySchemes:
    token: {type: http, scheme: bearer}
  requestBodies:
    Run:
      content:
        application/json:
          schema:
            properties:
              model: {type: string}
              key: {type: string, description: "Stands for the command, the software and the hardware."}
    Resident: {content: {application/json: {schema: {$ref: "#/components/schemas/ResidentRequest"}}}}
    Model: {content: {application/json: {schema: {$ref: "#/components/schemas/ModelRequest"}}}}
  responses:
    Model: {description: The model now., content: {application/json: {schema: {$ref: "#/components/schemas/Model"}}}}
    Resident: {description: The arena., content: {application/json: {schema: {$ref: "#/components/schemas/Resident"}}}}
    Residents: {description: The arenas., content: {application/json: {schema: {$ref: "#/components/schemas/Residents"}}}}
    Arena:
      description: The descriptor comes with the answer's first byte, as SCM_RIGHTS. The lease lasts as long as the connection.
      content: {application/json: {schema: {$ref: "#/components/schemas/Arena"}}}
    Locality: {description: The nodes., content: {application/json: {schema: {$ref: "#/components/schemas/Locality"}}}}
    Error:
      description: >-
        400 malformed or ambiguous, 401 no token, 403 not this caller's, 404 unknown, 409 pinned or in use, 413, 414 or 431 too large,
        429 too many requests, 502 the source failed or lacks a shard, 503 try again later, 507 it cannot fit.
      content: {application/json: {schema: {$ref: "#/components/schemas/Error"}}}
    HubError:
      description: An Error. X-Error-Code may be RepoNotFound, RevisionNotFound, EntryNotFound or GatedRepo.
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
        start_caches: {type: boolean, description: Evict only the model's start caches.}
    PullRequest:
      $ref: "#/components/schemas/ModelRequest"
      properties:
        include: {type: array, maxItems: 64, items: {type: string}, description: "Take the files that match, and no others."}
        exclude: {type: array, maxItems: 64, items: {type: string}}
        dry_run: {type: boolean, description: Only say what would be taken.}
    Model:
      properties:
        model: {type: string}
        revision: {type: string, pattern: "^[0-9a-f]{40}$"}
        tier: {$ref: "#/components/schemas/Tier"}
        total_bytes: {type: integer}
        cached_bytes: {type: integer}
        pinned: {type: boolean}
        tenant: {type: string}
        blocks: {type: string, description: "On request, a digit for each 128th of it: 0 is empty, and 9 full."}
        checkpoint: {type: string, description: Absent for the whole folder.}
        missing: {type: string, description: "The first file that the checkpoint needs, and its source lacks."}
        volumes: {type: integer, description: CSI volumes that hold it.}
        open_files: {type: integer}
        fetching: {type: boolean}
        outdated: {type: boolean}
        chosen: {type: boolean, description: "`stoke use` has made the plain name mean this revision."}
        last_used: {type: string, format: date-time}
        weights_opened: {type: string, format: date-time, description: "When a reader last opened any, since the daemon started."}
    Contents:
      properties:
        models:
          type: array
          items:
            $ref: "#/components/schemas/Model"
            properties: {disk_bytes: {type: integer, description: A file that several have counts for only one.}}
        start_caches:
          type: array
          items:
            $ref: "#/components/schemas/StartCache"
            properties:
              disk_bytes: {type: integer}
              usable: {type: boolean, description: "It is whole, and has not been replaced."}
              restores: {type: integer}
              last_used: {type: string, format: date-time}
        other_bytes: {type: integer, description: "The indexes, and files that no known revision has."}
    Run:
      properties:
        model: {type: string}
        revision: {type: string}
        exact: {type: string, description: "What was asked for, at that revision. Restore and save by this name."}
        path: {type: string, description: In the daemon's mount.}
        outdated: {type: boolean, description: Another start has kept the name from a newer revision.}
        start_cache: {type: string, description: "The id of the caller's, whether or not it exists."}
        no_start_cache: {type: string, description: Why the caller can have none.}
    StartCache:
      properties:
        model: {type: string}
        revision: {type: string}
        id: {type: string}
        program: {type: string}
        tenant: {type: string}
        namespace: {type: string}
        user: {type: integer, description: "Its owner, if it has no namespace. Absent for root."}
        sha256: {type: string}
        bytes: {type: integer}
        generation: {type: integer, description: How many starts have added to it.}
        saved: {type: string, format: date-time}
    Models:
      properties: {models: {type: array, items: {$ref: "#/components/schemas/Model"}}}
    PullEvent:
      $ref: "#/components/schemas/Model"
      properties:
        done: {type: boolean}
        error: {type: string}
        notice: {type: string, description: "Why the pull is waiting, or that the source did not answer. It may come without the model."}
        files: {type: array, description: "With `done`, in a dry run: what would be taken, as in Files.", items: {type: object}}
        left_out:
          type: array
          description: With `done`.
          items:
            properties:
              path: {type: string}
              bytes: {type: integer}
              reason: {enum: [format, precision, version, duplicate, training, adapter, sidecar, unnamed, filtered]}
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
        draining: {type: boolean}
        node: {type: string}
        version: {type: string}
        pid: {type: integer}
        started: {type: string, format: date-time}
        sources: {type: array, items: {properties: {name: {type: string}, url: {type: string}}}}
        mount: {properties: {path: {type: string}, mode: {enum: [passthrough, fuse, none]}, reason: {type: string}, keeper: {type: string}}}
        activity:
          properties:
            opens: {type: object, description: By tier., additionalProperties: {type: integer}}
            blocked_seconds: {type: number}
            read_errors: {type: integer}
            evictions: {type: integer}
            evicted_bytes: {type: integer}
            scrubbed_bytes: {type: integer}
            damaged_bytes: {type: integer}
            checksum_failures: {type: integer}
        cache:
          properties:
            dir: {type: string}
            limit_bytes: {type: integer}
            used_bytes: {type: integer}
            models: {type: integer}
            pinned: {type: integer}
        disks:
          type: array
          description: The folders that take the cache's files.
          items:
            properties:
              dir: {type: string}
              used_bytes: {type: integer}
              free_bytes: {type: integer}
              direct: {type: boolean, description: It is written with O_DIRECT.}
              reason: {type: string, description: Why it is not.}
              set_aside: {type: string, description: Why it is no longer used.}
        origin:
          properties:
            requests: {type: integer}
            bytes: {type: integer}
            retries: {type: integer}
            hedges: {type: integer}
            in_flight: {type: integer}
            connections: {type: integer}
            bytes_per_second: {type: number}
        peers:
          properties:
            url: {type: string}
            requests: {type: integer}
            bytes: {type: integer}
            served_bytes: {type: integer}
            failures: {type: integer}
        hints: {type: array, items: {properties: {url: {type: string}, error: {type: string}}}}
        gpus: {type: array, items: {$ref: "#/components/schemas/GPU"}}
        residents: {type: array, items: {$ref: "#/components/schemas/Resident"}}
        transfers: {type: array, items: {$ref: "#/components/schemas/Model"}}
    GPU:
      description: A reading that the driver does not give is absent.
      properties:
        uuid: {type: string}
        name: {type: string}
        kind: {enum: [whole, mig, shared]}
        slots: {type: integer}
        total_bytes: {type: integer}
        free_bytes: {type: integer}
        processes: {type: integer}
        utilization: {type: integer}
        pids: {type: array, items: {type: integer}}
        idle_bytes: {type: integer, description: Of resident models that would give way.}
        resident: {type: array, items: {type: string, description: NAME@REVISION}}
    Usage:
      properties:
        node: {type: string}
        since: {type: string, format: date, description: The first day that has a record.}
        until: {type: string, format: date}
        tenants:
          type: array
          items:
            properties:
              tenant: {type: string}
              day: {type: string, format: date}
              fetched_bytes: {type: integer}
              peer_bytes: {type: integer}
              starts: {type: integer}
              cache_byte_hours: {type: number}
              gpu_byte_hours: {type: number}
    Fleet:
      properties:
        nodes: {type: array, items: {type: string}}
        draining: {type: array, items: {type: string}}
        total_nodes: {type: integer}
        total_models: {type: integer}
        models:
          type: array
          items:
            properties:
              model: {type: string}
              revision: {type: string}
              total_bytes: {type: integer}
              holders: {type: integer}
              chosen: {type: boolean}
              revisions:
                type: array
                items:
                  properties:
                    revision: {type: string}
                    total_bytes: {type: integer}
                    holders: {type: integer}
                    nodes: {type: array, items: {properties: {node: {type: string}, tier: {type: string}, cached_bytes: {type: integer}}}}
              tiers: {type: array, description: On each of `nodes`., items: {$ref: "#/components/schemas/Tier"}}
    NodeScore:
      properties:
        node: {type: string}
        tier: {$ref: "#/components/schemas/Tier"}
        cached_bytes: {type: integer}
        total_bytes: {type: integer}
        ready_seconds: {type: number}
        engine_seconds: {type: number, description: "The part of that which is the engine's own, where it has been measured."}
        start_cache: {type: boolean, description: The node has one for the revision.}
    Locality:
      properties:
        model: {type: string}
        revision: {type: string}
        nodes: {type: array, items: {$ref: "#/components/schemas/NodeScore"}}
    PlaceRequest:
      required: [model, replicas]
      properties:
        model: {type: string}
        replicas: {type: integer, minimum: 1, maximum: 1000}
        gpu_memory_bytes: {type: integer, description: "On each of a replica's GPUs, weights included."}
        gpus: {type: integer, description: "For each replica. Default 1, or 0 if it needs no GPU memory."}
        strategy: {enum: [fastest, pack, spread]}
        nodes: {type: array, items: {type: string}, description: The only ones to consider.}
        dry_run: {type: boolean, description: Do not count the answer as load.}
    Placements:
      properties:
        model: {type: string}
        placements:
          type: array
          items: {$ref: "#/components/schemas/NodeScore", properties: {devices: {type: array, items: {type: string}}}}
        unplaced: {type: integer}
    UseRequest:
      properties: {model: {type: string, description: MODEL@REVISION}, latest: {type: boolean, description: Follow the source again.}}
    Choice:
      properties:
        model: {type: string}
        revision: {type: string, description: Absent if it follows the source again.}
        at: {type: integer, description: The later of two wins.}
        task: {type: string, description: "In the answer to /v1/use: the id for /v1/tasks."}
    Task:
      properties:
        id: {type: string}
        state: {enum: [taken, fetching, done, failed]}
        exact: {type: string}
        revision: {type: string}
        error: {type: string}
    NodeTask:
      $ref: "#/components/schemas/Task"
      properties: {node: {type: string}, draining: {type: boolean}, too_old: {type: boolean}}
    Removal:
      properties:
        model: {type: string}
        revision: {type: string}
        start_cache: {type: string}
        bytes: {type: integer}
        reason: {enum: [outdated, unused, orphaned, pinned, in use]}
    Pruned:
      properties:
        removed: {type: array, items: {$ref: "#/components/schemas/Removal"}}
        kept: {type: array, items: {$ref: "#/components/schemas/Removal"}}
        freed_bytes: {type: integer}
    Drained:
      properties:
        draining: {type: boolean}
        safe: {type: boolean, description: Other nodes have all that this one has whole.}
        copies:
          type: array
          items:
            properties:
              model: {type: string}
              revision: {type: string}
              checkpoint: {type: string}
              start_cache: {type: string}
              bytes: {type: integer}
              node: {type: string}
              error: {type: string}
    Cause: {enum: [source, retries, peers, disk, loader]}
    Start:
      properties:
        model: {type: string}
        revision: {type: string}
        checkpoint: {type: string}
        began: {type: string, format: date-time}
        readers:
          type: array
          items: {properties: {user: {type: integer}, pid: {type: integer}, process: {type: string}, namespace: {type: string}}}
        running: {type: boolean}
        tier: {$ref: "#/components/schemas/Tier"}
        origin_bytes: {type: integer}
        peer_bytes: {type: integer}
        failed_reads: {type: integer}
        seconds: {type: number}
        spent: {description: The seconds of each cause., additionalProperties: {type: number}}
        largest: {$ref: "#/components/schemas/Cause"}
        timeline: {type: array, items: {properties: {cause: {$ref: "#/components/schemas/Cause"}, seconds: {type: number}}}}
        evicted:
          properties: {at: {type: string, format: date-time}, reason: {enum: [room, limit, evict, prune]}, for: {type: string}}
    PullOptions:
      properties:
        task: {type: string, description: Any new text. Nodes report under it to /v1/tasks. The other options need one.}
        pin: {type: boolean}
        all: {type: boolean}
        to: {$ref: "#/components/schemas/Tier"}
        from_peers: {type: boolean, description: Never race a slow peer with the source.}
        start_cache: {type: string, description: "Fetch this start cache of the model, and no weights."}
    PrewarmRequest:
      $ref: "#/components/schemas/PullOptions"
      required: [model]
      properties:
        model: {type: string}
        count: {type: integer, description: "How many nodes should have it. Default: all of `nodes`, or 1."}
        nodes: {type: array, items: {type: string}, description: The only ones to consider.}
    Holding:
      properties:
        model: {type: string}
        revision: {type: string}
        tier: {$ref: "#/components/schemas/Tier"}
        total_bytes: {type: integer}
        cached_bytes: {type: integer}
        fetching: {type: boolean}
        confirmed: {type: string, format: date-time}
        checkpoint: {type: string}
        weights: {type: string, description: "Opaque, and the same in each revision that has that checkpoint's weights."}
    Report:
      required: [node]
      properties:
        node: {type: string}
        mount: {type: string}
        peer_url: {type: string, description: An empty host stands for the sender's address.}
        leaving: {type: boolean}
        draining: {type: boolean}
        choices_digest: {type: string}
        choices: {type: array, items: {$ref: "#/components/schemas/Choice"}}
        tasks: {type: array, items: {$ref: "#/components/schemas/Task"}}
        digest: {type: string, description: "Stands for `models`, which a heartbeat leaves out."}
        models: {type: array, items: {$ref: "#/components/schemas/Holding"}}
        checkpoints:
          type: array
          description: Those of the revisions that have several.
          items:
            $ref: "#/components/schemas/Holding"
            properties: {sets: {type: array, items: {type: string}, description: "The paths of its files, without the numbers of shards."}}
        start_caches: {type: array, items: {$ref: "#/components/schemas/StartCache"}}
        engine_starts:
          type: array
          description: How long each model's engine last took, without a start cache and with one.
          items: {properties: {model: {type: string}, cold_seconds: {type: number}, warm_seconds: {type: number}}}
        free_bytes: {type: integer}
        room_bytes: {type: integer, description: Of the cache that is not pinned.}
        queued_bytes: {type: integer}
        speeds: {properties: {network: {type: number}, disk: {type: number}, device: {type: number}}}
        gpus: {type: array, items: {$ref: "#/components/schemas/GPU"}}
        wait: {type: boolean, description: "Hold the answer until there is an order, or for 4 s."}
        last_order: {type: integer}
    ReportAnswer:
      properties:
        need_models: {type: boolean}
        choices: {type: array, description: "The fleet's, if the node's differ.", items: {$ref: "#/components/schemas/Choice"}}
        orders:
          type: array
          items:
            $ref: "#/components/schemas/PullOptions"
            properties:
              id: {type: integer}
              model: {type: string, description: Pull it.}
              give_way: {type: boolean, description: "Free the GPUs of idle models, but for those in `keep`."}
              keep: {type: array, items: {type: string}}
              namespace: {type: string, description: That of the pod which they give way to. Another's copy is not kept.}
    PeersRequest:
      properties: {node: {type: string}, model: {type: string}, revision: {type: string}}
    Peers:
      properties:
        peers:
          type: array
          items: {properties: {node: {type: string}, url: {type: string}, complete: {type: boolean}, fetching: {type: boolean}}}
    Tensor:
      properties:
        name: {type: string}
        dtype: {type: string}
        shape: {type: array, items: {type: integer}}
        offset: {type: integer}
        bytes: {type: integer}
        component:
          type: string
          description: The folder of the tensor's file. If two components share a name, every name in a folder starts with that folder and a slash.
    ResidentRequest:
      required: [model]
      properties:
        model: {type: string}
        device: {type: string, description: "cpu, cuda:N as the daemon counts, or a UUID."}
        variant: {type: string}
        priority: {type: integer}
        rank: {type: integer}
        ranks: {type: integer}
        rules: {type: array, items: {properties: {match: {type: string}, dim: {type: integer}}}}
        tensors: {type: array, items: {$ref: "#/components/schemas/Tensor"}}
        pid: {type: integer}
        bytes: {type: integer, description: "Of a declared model. Default: the checkpoint's size."}
    Resident:
      properties:
        model: {type: string}
        revision: {type: string}
        variant: {type: string}
        tenant: {type: string}
        device: {type: string}
        bytes: {type: integer}
        leases: {type: integer}
        priority: {type: integer}
        last_used: {type: string, format: date-time}
        loading: {type: boolean}
        external: {type: boolean, description: Another process holds the memory.}
        condemned: {type: boolean, description: It came from a damaged file. It goes when its leases do.}
        namespace: {type: string, description: Set if it belongs to the pods of one.}
    Residents:
      properties:
        gpus: {type: array, items: {$ref: "#/components/schemas/GPU"}}
        residents: {type: array, items: {$ref: "#/components/schemas/Resident"}}
        no_gpus: {type: string, description: "Why there are none, if that is known."}
    Arena:
      $ref: "#/components/schemas/Resident"
      properties:
        map_bytes: {type: integer}
        tensors: {type: array, items: {$ref: "#/components/schemas/Tensor"}}
