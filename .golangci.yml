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
          files: ["${config-path}/internal/weights/**", "!$test"]
          deny: *project
        model:
          list-mode: lax
          files: ["${config-path}/internal/model/**", "!$test"]
          allow: [stoke.dev/stoke/internal/weights]
          deny: *project
        evict:
          list-mode: lax
          files: ["${config-path}/internal/evict/**", "!$test"]
          deny: *project
        load:
          list-mode: lax
          files: ["${config-path}/internal/load/**", "!$test"]
          deny: *project
        space:
          list-mode: lax
          files: ["${config-path}/internal/space/**", "!$test"]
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
          allow: [stoke.dev/stoke/internal/kvfile, stoke.dev/stoke/internal/units]
          deny: *project
        catalog:
          list-mode: lax
          files: ["${config-path}/internal/catalog/**", "!$test"]
          allow: [stoke.dev/stoke/internal/origin, stoke.dev/stoke/internal/model, stoke.dev/stoke/internal/kvfile]
          deny: *project
        prefetch:
          list-mode: lax
          files: ["${config-path}/prefetch/**", "!$test"]
          allow: [stoke.dev/stoke/cache]
          deny: *project
        store:
          list-mode: lax
          files: ["${config-path}/internal/store/**", "!$test"]
          allow: [stoke.dev/stoke/cache, stoke.dev/stoke/prefetch, stoke.dev/stoke/internal/catalog, stoke.dev/stoke/internal/evict, stoke.dev/stoke/internal/kvfile, stoke.dev/stoke/internal/load, stoke.dev/stoke/internal/model, stoke.dev/stoke/internal/origin, stoke.dev/stoke/internal/space, stoke.dev/stoke/internal/tenant, stoke.dev/stoke/internal/units, stoke.dev/stoke/internal/weights]
          deny: *project
        fusefs:
          list-mode: lax
          files: ["${config-path}/fusefs/**", "!$test"]
          deny: *project
        nodeapi:
          list-mode: lax
          files: ["${config-path}/internal/nodeapi/**", "!$test"]
          allow: [stoke.dev/stoke/api, stoke.dev/stoke/internal/store, stoke.dev/stoke/internal/httpjson, stoke.dev/stoke/internal/metrics, stoke.dev/stoke/internal/model, stoke.dev/stoke/gpuload, stoke.dev/stoke/internal/access, stoke.dev/stoke/internal/origin, stoke.dev/stoke/internal/statuspage, stoke.dev/stoke/internal/tenant, stoke.dev/stoke/internal/usage]
          deny: *project
        keeper:
          list-mode: lax
          files: ["${config-path}/internal/keeper/**", "!$test"]
          allow: [stoke.dev/stoke/fusefs]
          deny: *project
        tenant:
          list-mode: lax
          files: ["${config-path}/internal/tenant/**", "!$test"]
          allow: [stoke.dev/stoke/internal/config, stoke.dev/stoke/internal/secure, stoke.dev/stoke/internal/units]
          deny: *project
        access:
          list-mode: lax
          files: ["${config-path}/internal/access/**", "!$test"]
          allow: [stoke.dev/stoke/internal/httpjson, stoke.dev/stoke/internal/tenant]
          deny: *project
        usage:
          list-mode: lax
          files: ["${config-path}/internal/usage/**", "!$test"]
          allow: [stoke.dev/stoke/api, stoke.dev/stoke/internal/kvfile]
          deny: *project
        hubserver:
          list-mode: lax
          files: ["${config-path}/internal/hubserver/**", "!$test"]
          allow: [stoke.dev/stoke/api, stoke.dev/stoke/internal/access, stoke.dev/stoke/internal/httpjson, stoke.dev/stoke/internal/model, stoke.dev/stoke/internal/origin, stoke.dev/stoke/internal/store, stoke.dev/stoke/internal/tenant]
          deny: *project
        placement:
          list-mode: lax
          files: ["${config-path}/placement/**", "!$test"]
          allow: [stoke.dev/stoke/api, stoke.dev/stoke/internal/model]
          deny: *project
        gpuload:
          list-mode: lax
          files: ["${config-path}/gpuload/**", "!$test"]
          allow: [stoke.dev/stoke/internal/weights, stoke.dev/stoke/internal/units]
          deny: *project
        kube:
          list-mode: lax
          files: ["${config-path}/internal/kube/**", "!$test"]
          allow: [stoke.dev/stoke/api, stoke.dev/stoke/internal/httpjson]
          deny: *project
        only-kube-knows-kubernetes:
          list-mode: lax
          files: ["$all", "!${config-path}/internal/kube/**", "!$test"]
          deny: [{pkg: k8s.io, desc: keep it in internal/kube}]
        bench:
          list-mode: lax
          files: ["${config-path}/bench/**", "!$test"]
          allow: [stoke.dev/stoke/api, stoke.dev/stoke/client, stoke.dev/stoke/bench, stoke.dev/stoke/internal/child, stoke.dev/stoke/internal/config, stoke.dev/stoke/internal/model, stoke.dev/stoke/internal/s3stub, stoke.dev/stoke/internal/synth, stoke.dev/stoke/internal/units, stoke.dev/stoke/internal/weights]
          deny: *project
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
