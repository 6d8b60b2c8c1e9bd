version: "2"
run:
  build-tags: [real]
linters:
  enable: [depguard, errorlint, lll, misspell, revive, unconvert, unparam]
  exclusions:
    presets: [std-error-handling]
  settings:
    errcheck:
      exclude-functions: [(io.Closer).Close]
    lll:
      line-length: 140
    # Imports run one way. Each package may use only the project's packages that are listed for it, and
    # those of internal/util unless it is one of them. `go test ./cmd/stoke` fails for a package with no rule.
    depguard:
      rules:
        only-kube-knows-kubernetes:
          list-mode: lax
          files: ["$all", "!${config-path}/internal/cluster/kube/**", "!$test"]
          deny: [{pkg: k8s.io, desc: keep it in internal/cluster/kube}]
        api:
          list-mode: lax
          files: ["${config-path}/api/*.go", "!$test"]
          deny: &project [{pkg: stoke.dev/stoke, desc: see the table in docs/architecture.md}]
        bench:
          list-mode: lax
          files: ["${config-path}/bench/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
            - stoke.dev/stoke/bench/internal/loader$
            - stoke.dev/stoke/client$
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/engine/weights$
            - stoke.dev/stoke/internal/sim/s3stub$
            - stoke.dev/stoke/internal/sim/synth$
            - stoke.dev/stoke/internal/util
          deny: *project
        bench-loader:
          list-mode: lax
          files: ["${config-path}/bench/internal/loader/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/engine/model$, stoke.dev/stoke/internal/engine/weights$]
          deny: *project
        cache:
          list-mode: lax
          files: ["${config-path}/cache/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/util]
          deny: *project
        client:
          list-mode: lax
          files: ["${config-path}/client/*.go", "!$test"]
          allow: [stoke.dev/stoke/api$]
          deny: *project
        cmd-stoke:
          list-mode: lax
          files: ["${config-path}/cmd/stoke/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
            - stoke.dev/stoke/bench$
            - stoke.dev/stoke/client$
            - stoke.dev/stoke/internal/cluster/errand$
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/engine/tenant$
            - stoke.dev/stoke/internal/engine/weights$
            - stoke.dev/stoke/internal/node$
            - stoke.dev/stoke/internal/node/doctor$
            - stoke.dev/stoke/internal/server/hubserver$
            - stoke.dev/stoke/internal/sim/fleetsim$
            - stoke.dev/stoke/internal/sim/s3stub$
            - stoke.dev/stoke/internal/sim/synth$
            - stoke.dev/stoke/internal/start/launch$
            - stoke.dev/stoke/internal/start/startbench$
            - stoke.dev/stoke/internal/util
          deny: *project
        cmd-launcher:
          list-mode: lax
          files: ["${config-path}/cmd/stoke-launcher/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/start/launch$, stoke.dev/stoke/internal/util]
          deny: *project
        fusefs:
          list-mode: lax
          files: ["${config-path}/fusefs/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/util]
          deny: *project
        gpuload:
          list-mode: lax
          files: ["${config-path}/gpuload/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/engine/weights$, stoke.dev/stoke/internal/util]
          deny: *project
        cluster-errand:
          list-mode: lax
          files: ["${config-path}/internal/cluster/errand/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
            - stoke.dev/stoke/client$
            - stoke.dev/stoke/internal/util
          deny: *project
        cluster-hints:
          list-mode: lax
          files: ["${config-path}/internal/cluster/hints/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
            - stoke.dev/stoke/internal/server/metrics$
            - stoke.dev/stoke/internal/server/statuspage$
            - stoke.dev/stoke/placement$
            - stoke.dev/stoke/internal/util
          deny: *project
        cluster-kube:
          list-mode: lax
          files: ["${config-path}/internal/cluster/kube/*.go", "!$test"]
          allow: [stoke.dev/stoke/api$, stoke.dev/stoke/internal/util]
          deny: *project
        cluster-peer:
          list-mode: lax
          files: ["${config-path}/internal/cluster/peer/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
            - stoke.dev/stoke/internal/engine/catalog$
            - stoke.dev/stoke/internal/engine/store$
            - stoke.dev/stoke/internal/origin$
            - stoke.dev/stoke/prefetch$
            - stoke.dev/stoke/internal/util
          deny: *project
        cluster-reporter:
          list-mode: lax
          files: ["${config-path}/internal/cluster/reporter/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
            - stoke.dev/stoke/client$
            - stoke.dev/stoke/placement$
            - stoke.dev/stoke/internal/util
          deny: *project
        engine-catalog:
          list-mode: lax
          files: ["${config-path}/internal/engine/catalog/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/origin$
            - stoke.dev/stoke/internal/util
          deny: *project
        engine-choice:
          list-mode: lax
          files: ["${config-path}/internal/engine/choice/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
          deny: *project
        engine-enginetest:
          list-mode: lax
          files: ["${config-path}/internal/engine/enginetest/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/cache$
            - stoke.dev/stoke/internal/engine/catalog$
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/engine/revision$
            - stoke.dev/stoke/internal/origin$
            - stoke.dev/stoke/prefetch$
            - stoke.dev/stoke/internal/util
          deny: *project
        engine-evict:
          list-mode: lax
          files: ["${config-path}/internal/engine/evict/*.go", "!$test"]
          deny: *project
        engine-integrity:
          list-mode: lax
          files: ["${config-path}/internal/engine/integrity/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/cache$
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/engine/object$
            - stoke.dev/stoke/internal/engine/refusal$
            - stoke.dev/stoke/internal/engine/revision$
            - stoke.dev/stoke/internal/engine/space$
            - stoke.dev/stoke/internal/origin$
            - stoke.dev/stoke/prefetch$
            - stoke.dev/stoke/internal/util
          deny: *project
        engine-load:
          list-mode: lax
          files: ["${config-path}/internal/engine/load/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/engine/revision$
            - stoke.dev/stoke/internal/util
          deny: *project
        engine-model:
          list-mode: lax
          files: ["${config-path}/internal/engine/model/*.go", "!$test"]
          deny: *project
        engine-object:
          list-mode: lax
          files: ["${config-path}/internal/engine/object/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/cache$
            - stoke.dev/stoke/internal/engine/revision$
            - stoke.dev/stoke/internal/origin$
            - stoke.dev/stoke/prefetch$
          deny: *project
        engine-planner:
          list-mode: lax
          files: ["${config-path}/internal/engine/planner/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/cache$
            - stoke.dev/stoke/internal/engine/catalog$
            - stoke.dev/stoke/internal/engine/integrity$
            - stoke.dev/stoke/internal/engine/load$
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/engine/object$
            - stoke.dev/stoke/internal/engine/revision$
            - stoke.dev/stoke/internal/engine/space$
            - stoke.dev/stoke/internal/engine/weights$
            - stoke.dev/stoke/internal/origin$
            - stoke.dev/stoke/prefetch$
            - stoke.dev/stoke/internal/util
          deny: *project
        engine-readin:
          list-mode: lax
          files: ["${config-path}/internal/engine/readin/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/cache$
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/engine/object$
            - stoke.dev/stoke/internal/engine/revision$
            - stoke.dev/stoke/internal/engine/space$
            - stoke.dev/stoke/internal/util
          deny: *project
        engine-refusal:
          list-mode: lax
          files: ["${config-path}/internal/engine/refusal/*.go", "!$test"]
          deny: *project
        engine-revision:
          list-mode: lax
          files: ["${config-path}/internal/engine/revision/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
            - stoke.dev/stoke/cache$
            - stoke.dev/stoke/internal/engine/catalog$
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/engine/refusal$
            - stoke.dev/stoke/internal/engine/tenant$
            - stoke.dev/stoke/internal/origin$
            - stoke.dev/stoke/internal/util
          deny: *project
        engine-service:
          list-mode: lax
          files: ["${config-path}/internal/engine/service/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
            - stoke.dev/stoke/gpuload$
            - stoke.dev/stoke/internal/engine/choice$
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/engine/object$
            - stoke.dev/stoke/internal/engine/refusal$
            - stoke.dev/stoke/internal/engine/store$
            - stoke.dev/stoke/internal/engine/tenant$
            - stoke.dev/stoke/internal/engine/usage$
            - stoke.dev/stoke/internal/engine/weights$
            - stoke.dev/stoke/internal/origin$
            - stoke.dev/stoke/internal/start/bundle$
            - stoke.dev/stoke/internal/util
          deny: *project
        engine-space:
          list-mode: lax
          files: ["${config-path}/internal/engine/space/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/cache$
            - stoke.dev/stoke/internal/engine/evict$
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/engine/refusal$
            - stoke.dev/stoke/internal/engine/revision$
            - stoke.dev/stoke/internal/engine/tenant$
            - stoke.dev/stoke/prefetch$
            - stoke.dev/stoke/internal/util
          deny: *project
        engine-starts:
          list-mode: lax
          files: ["${config-path}/internal/engine/starts/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/engine/revision$
            - stoke.dev/stoke/internal/util
          deny: *project
        engine-store:
          list-mode: lax
          files: ["${config-path}/internal/engine/store/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
            - stoke.dev/stoke/cache$
            - stoke.dev/stoke/internal/engine/catalog$
            - stoke.dev/stoke/internal/engine/choice$
            - stoke.dev/stoke/internal/engine/integrity$
            - stoke.dev/stoke/internal/engine/load$
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/engine/object$
            - stoke.dev/stoke/internal/engine/planner$
            - stoke.dev/stoke/internal/engine/readin$
            - stoke.dev/stoke/internal/engine/refusal$
            - stoke.dev/stoke/internal/engine/revision$
            - stoke.dev/stoke/internal/engine/space$
            - stoke.dev/stoke/internal/engine/starts$
            - stoke.dev/stoke/internal/engine/tenant$
            - stoke.dev/stoke/internal/origin$
            - stoke.dev/stoke/prefetch$
            - stoke.dev/stoke/internal/util
          deny: *project
        engine-tenant:
          list-mode: lax
          files: ["${config-path}/internal/engine/tenant/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/util]
          deny: *project
        engine-usage:
          list-mode: lax
          files: ["${config-path}/internal/engine/usage/*.go", "!$test"]
          allow: [stoke.dev/stoke/api$, stoke.dev/stoke/internal/util]
          deny: *project
        engine-weights:
          list-mode: lax
          files: ["${config-path}/internal/engine/weights/*.go", "!$test"]
          deny: *project
        node:
          list-mode: lax
          files: ["${config-path}/internal/node/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
            - stoke.dev/stoke/cache$
            - stoke.dev/stoke/client$
            - stoke.dev/stoke/fusefs$
            - stoke.dev/stoke/internal/cluster/errand$
            - stoke.dev/stoke/internal/cluster/hints$
            - stoke.dev/stoke/internal/cluster/kube$
            - stoke.dev/stoke/internal/cluster/peer$
            - stoke.dev/stoke/internal/cluster/reporter$
            - stoke.dev/stoke/internal/engine/catalog$
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/engine/readin$
            - stoke.dev/stoke/internal/engine/service$
            - stoke.dev/stoke/internal/engine/store$
            - stoke.dev/stoke/internal/engine/tenant$
            - stoke.dev/stoke/internal/engine/usage$
            - stoke.dev/stoke/internal/origin$
            - stoke.dev/stoke/internal/origin/az$
            - stoke.dev/stoke/internal/origin/file$
            - stoke.dev/stoke/internal/origin/gs$
            - stoke.dev/stoke/internal/origin/hf$
            - stoke.dev/stoke/internal/origin/s3$
            - stoke.dev/stoke/internal/server/access$
            - stoke.dev/stoke/internal/server/hfcache$
            - stoke.dev/stoke/internal/server/hubserver$
            - stoke.dev/stoke/internal/server/keeper$
            - stoke.dev/stoke/internal/server/metrics$
            - stoke.dev/stoke/internal/server/nodeapi$
            - stoke.dev/stoke/prefetch$
            - stoke.dev/stoke/internal/util
          deny: *project
        node-doctor:
          list-mode: lax
          files: ["${config-path}/internal/node/doctor/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/client$
            - stoke.dev/stoke/fusefs$
            - stoke.dev/stoke/gpuload$
            - stoke.dev/stoke/internal/util
          deny: *project
        origin:
          list-mode: lax
          files: ["${config-path}/internal/origin/*.go", "!$test"]
          deny: *project
        origin-az:
          list-mode: lax
          files: ["${config-path}/internal/origin/az/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/internal/origin$
          deny: *project
        origin-file:
          list-mode: lax
          files: ["${config-path}/internal/origin/file/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/origin$]
          deny: *project
        origin-gs:
          list-mode: lax
          files: ["${config-path}/internal/origin/gs/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/internal/origin$
          deny: *project
        origin-hf:
          list-mode: lax
          files: ["${config-path}/internal/origin/hf/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/origin$]
          deny: *project
        origin-origintest:
          list-mode: lax
          files: ["${config-path}/internal/origin/origintest/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/origin$]
          deny: *project
        origin-s3:
          list-mode: lax
          files: ["${config-path}/internal/origin/s3/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/origin$]
          deny: *project
        server-access:
          list-mode: lax
          files: ["${config-path}/internal/server/access/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/engine/tenant$, stoke.dev/stoke/internal/util]
          deny: *project
        server-hfcache:
          list-mode: lax
          files: ["${config-path}/internal/server/hfcache/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/fusefs$
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/engine/refusal$
            - stoke.dev/stoke/internal/engine/store$
            - stoke.dev/stoke/internal/origin$
            - stoke.dev/stoke/internal/origin/hf$
            - stoke.dev/stoke/internal/server/hubserver$
            - stoke.dev/stoke/internal/util
          deny: *project
        server-hubserver:
          list-mode: lax
          files: ["${config-path}/internal/server/hubserver/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
            - stoke.dev/stoke/internal/engine/model$
            - stoke.dev/stoke/internal/engine/refusal$
            - stoke.dev/stoke/internal/engine/service$
            - stoke.dev/stoke/internal/engine/store$
            - stoke.dev/stoke/internal/engine/tenant$
            - stoke.dev/stoke/internal/origin$
            - stoke.dev/stoke/internal/origin/hf$
            - stoke.dev/stoke/internal/server/access$
            - stoke.dev/stoke/internal/util
          deny: *project
        server-keeper:
          list-mode: lax
          files: ["${config-path}/internal/server/keeper/*.go", "!$test"]
          allow: [stoke.dev/stoke/fusefs$, stoke.dev/stoke/internal/util]
          deny: *project
        server-metrics:
          list-mode: lax
          files: ["${config-path}/internal/server/metrics/*.go", "!$test"]
          allow: [stoke.dev/stoke/api$]
          deny: *project
        server-nodeapi:
          list-mode: lax
          files: ["${config-path}/internal/server/nodeapi/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
            - stoke.dev/stoke/internal/engine/service$
            - stoke.dev/stoke/internal/engine/tenant$
            - stoke.dev/stoke/internal/server/access$
            - stoke.dev/stoke/internal/server/metrics$
            - stoke.dev/stoke/internal/server/statuspage$
            - stoke.dev/stoke/internal/util
          deny: *project
        server-statuspage:
          list-mode: lax
          files: ["${config-path}/internal/server/statuspage/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/util]
          deny: *project
        sim-fleetsim:
          list-mode: lax
          files: ["${config-path}/internal/sim/fleetsim/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/api$
            - stoke.dev/stoke/internal/engine/evict$
            - stoke.dev/stoke/placement$
            - stoke.dev/stoke/internal/util
          deny: *project
        sim-hubstub:
          list-mode: lax
          files: ["${config-path}/internal/sim/hubstub/*.go", "!$test"]
          allow:
            - stoke.dev/stoke/internal/origin/origintest$
            - stoke.dev/stoke/internal/sim/s3stub$
            - stoke.dev/stoke/internal/sim/synth$
          deny: *project
        sim-s3stub:
          list-mode: lax
          files: ["${config-path}/internal/sim/s3stub/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/sim/synth$]
          deny: *project
        sim-synth:
          list-mode: lax
          files: ["${config-path}/internal/sim/synth/*.go", "!$test"]
          deny: *project
        start-bundle:
          list-mode: lax
          files: ["${config-path}/internal/start/bundle/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/util]
          deny: *project
        start-launch:
          list-mode: lax
          files: ["${config-path}/internal/start/launch/*.go", "!$test"]
          allow: [stoke.dev/stoke/api$, stoke.dev/stoke/client$, stoke.dev/stoke/internal/start/bundle$, stoke.dev/stoke/internal/util]
          deny: *project
        start-startbench:
          list-mode: lax
          files: ["${config-path}/internal/start/startbench/*.go", "!$test"]
          allow: [stoke.dev/stoke/api$, stoke.dev/stoke/client$, stoke.dev/stoke/internal/start/launch$, stoke.dev/stoke/internal/util]
          deny: *project
        util-background:
          list-mode: lax
          files: ["${config-path}/internal/util/background/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/util/backoff$]
          deny: *project
        util-backoff:
          list-mode: lax
          files: ["${config-path}/internal/util/backoff/*.go", "!$test"]
          deny: *project
        util-child:
          list-mode: lax
          files: ["${config-path}/internal/util/child/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/util/backoff$]
          deny: *project
        util-config:
          list-mode: lax
          files: ["${config-path}/internal/util/config/*.go", "!$test"]
          deny: *project
        util-folders:
          list-mode: lax
          files: ["${config-path}/internal/util/folders/*.go", "!$test"]
          deny: *project
        util-httpjson:
          list-mode: lax
          files: ["${config-path}/internal/util/httpjson/*.go", "!$test"]
          allow: [stoke.dev/stoke/api$]
          deny: *project
        util-kvfile:
          list-mode: lax
          files: ["${config-path}/internal/util/kvfile/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/util/backoff$]
          deny: *project
        util-limit:
          list-mode: lax
          files: ["${config-path}/internal/util/limit/*.go", "!$test"]
          allow: [stoke.dev/stoke/api$, stoke.dev/stoke/internal/util/httpjson$]
          deny: *project
        util-pagecache:
          list-mode: lax
          files: ["${config-path}/internal/util/pagecache/*.go", "!$test"]
          deny: *project
        util-secure:
          list-mode: lax
          files: ["${config-path}/internal/util/secure/*.go", "!$test"]
          allow: [stoke.dev/stoke/internal/util/httpjson$]
          deny: *project
        util-units:
          list-mode: lax
          files: ["${config-path}/internal/util/units/*.go", "!$test"]
          deny: *project
        placement:
          list-mode: lax
          files: ["${config-path}/placement/*.go", "!$test"]
          allow: [stoke.dev/stoke/api$, stoke.dev/stoke/internal/engine/choice$, stoke.dev/stoke/internal/engine/model$]
          deny: *project
        prefetch:
          list-mode: lax
          files: ["${config-path}/prefetch/*.go", "!$test"]
          allow: [stoke.dev/stoke/cache$, stoke.dev/stoke/internal/util]
          deny: *project
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
