version: "2"
run:
  build-tags: [real]
linters:
  enable: [depguard, errorlint, misspell, revive, unconvert, unparam]
  exclusions:
    presets: [std-error-handling]
  settings:
    errcheck:
      exclude-functions: [(io.Closer).Close]
    # Imports run one way. Each package may use only the project's packages listed for it.
    depguard:
      rules:
        api:
          list-mode: lax
          files: ["${config-path}/api/**", "!$test"]
          deny: &project [{pkg: stoke.dev/stoke, desc: see the table in docs/architecture.md}]
        client:
          list-mode: lax
          files: ["${config-path}/client/**", "!$test"]
          allow: [stoke.dev/stoke/api]
          deny: *project
        weights:
          list-mode: lax
          files: ["${config-path}/internal/engine/weights/**", "!$test"]
          deny: *project
        model:
          list-mode: lax
          files: ["${config-path}/internal/engine/model/**", "!$test"]
          allow: [stoke.dev/stoke/internal/engine/weights]
          deny: *project
        evict:
          list-mode: lax
          files: ["${config-path}/internal/engine/evict/**", "!$test"]
          deny: *project
        load:
          list-mode: lax
          files: ["${config-path}/internal/engine/load/**", "!$test"]
          deny: *project
        space:
          list-mode: lax
          files: ["${config-path}/internal/engine/space/**", "!$test"]
          allow: [stoke.dev/stoke/cache]
          deny: *project
        origin:
          list-mode: lax
          files: ["${config-path}/internal/origin/**", "!$test"]
          allow: [stoke.dev/stoke/internal/origin]
          deny: *project
        cache:
          list-mode: lax
          files: ["${config-path}/cache/**", "!$test"]
          allow: [stoke.dev/stoke/internal/util/kvfile, stoke.dev/stoke/internal/util/units]
          deny: *project
        catalog:
          list-mode: lax
          files: ["${config-path}/internal/engine/catalog/**", "!$test"]
          allow: [stoke.dev/stoke/internal/origin, stoke.dev/stoke/internal/engine/model, stoke.dev/stoke/internal/util/kvfile]
          deny: *project
        prefetch:
          list-mode: lax
          files: ["${config-path}/prefetch/**", "!$test"]
          allow: [stoke.dev/stoke/cache]
          deny: *project
        store:
          list-mode: lax
          files: ["${config-path}/internal/engine/store/**", "!$test"]
          allow: [stoke.dev/stoke/cache, stoke.dev/stoke/prefetch, stoke.dev/stoke/internal/engine/catalog, stoke.dev/stoke/internal/engine/evict, stoke.dev/stoke/internal/util/kvfile, stoke.dev/stoke/internal/engine/load, stoke.dev/stoke/internal/engine/model, stoke.dev/stoke/internal/origin, stoke.dev/stoke/internal/engine/space, stoke.dev/stoke/internal/engine/tenant, stoke.dev/stoke/internal/util/units, stoke.dev/stoke/internal/engine/weights]
          deny: *project
        fusefs:
          list-mode: lax
          files: ["${config-path}/fusefs/**", "!$test"]
          deny: *project
        nodeapi:
          list-mode: lax
          files: ["${config-path}/internal/server/nodeapi/**", "!$test"]
          allow: [stoke.dev/stoke/api, stoke.dev/stoke/internal/engine/store, stoke.dev/stoke/internal/util/httpjson, stoke.dev/stoke/internal/server/metrics, stoke.dev/stoke/internal/engine/model, stoke.dev/stoke/gpuload, stoke.dev/stoke/internal/server/access, stoke.dev/stoke/internal/origin, stoke.dev/stoke/internal/server/statuspage, stoke.dev/stoke/internal/engine/tenant, stoke.dev/stoke/internal/engine/usage]
          deny: *project
        keeper:
          list-mode: lax
          files: ["${config-path}/internal/server/keeper/**", "!$test"]
          allow: [stoke.dev/stoke/fusefs]
          deny: *project
        tenant:
          list-mode: lax
          files: ["${config-path}/internal/engine/tenant/**", "!$test"]
          allow: [stoke.dev/stoke/internal/util/config, stoke.dev/stoke/internal/util/secure, stoke.dev/stoke/internal/util/units]
          deny: *project
        access:
          list-mode: lax
          files: ["${config-path}/internal/server/access/**", "!$test"]
          allow: [stoke.dev/stoke/internal/util/httpjson, stoke.dev/stoke/internal/engine/tenant]
          deny: *project
        usage:
          list-mode: lax
          files: ["${config-path}/internal/engine/usage/**", "!$test"]
          allow: [stoke.dev/stoke/api, stoke.dev/stoke/internal/util/kvfile]
          deny: *project
        hubserver:
          list-mode: lax
          files: ["${config-path}/internal/server/hubserver/**", "!$test"]
          allow: [stoke.dev/stoke/api, stoke.dev/stoke/internal/server/access, stoke.dev/stoke/internal/util/httpjson, stoke.dev/stoke/internal/engine/model, stoke.dev/stoke/internal/origin, stoke.dev/stoke/internal/engine/store, stoke.dev/stoke/internal/engine/tenant]
          deny: *project
        placement:
          list-mode: lax
          files: ["${config-path}/placement/**", "!$test"]
          allow: [stoke.dev/stoke/api, stoke.dev/stoke/internal/engine/model]
          deny: *project
        gpuload:
          list-mode: lax
          files: ["${config-path}/gpuload/**", "!$test"]
          allow: [stoke.dev/stoke/internal/engine/weights, stoke.dev/stoke/internal/util/units]
          deny: *project
        kube:
          list-mode: lax
          files: ["${config-path}/internal/cluster/kube/**", "!$test"]
          allow: [stoke.dev/stoke/api, stoke.dev/stoke/internal/util/httpjson]
          deny: *project
        only-kube-knows-kubernetes:
          list-mode: lax
          files: ["$all", "!${config-path}/internal/cluster/kube/**", "!$test"]
          deny: [{pkg: k8s.io, desc: keep it in internal/cluster/kube}]
        bench:
          list-mode: lax
          files: ["${config-path}/bench/**", "!$test"]
          allow: [stoke.dev/stoke/api, stoke.dev/stoke/client, stoke.dev/stoke/bench, stoke.dev/stoke/internal/util/child, stoke.dev/stoke/internal/util/config, stoke.dev/stoke/internal/engine/model, stoke.dev/stoke/internal/sim/s3stub, stoke.dev/stoke/internal/sim/synth, stoke.dev/stoke/internal/util/units, stoke.dev/stoke/internal/engine/weights]
          deny: *project
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
