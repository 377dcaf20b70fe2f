# Printed by `meta-harness deployments`, for a process worker that has meta-harness installed.
# `workspace` is a folder on the worker, or s3://BUCKET/PREFIX, which each run pulls from and pushes to.
# Keys go in the worker's environment, and never here.
#   prefect work-pool create --type process meta-harness
#   prefect --no-prompt deploy --all
#   prefect worker start --pool meta-harness --limit 1
name: meta-harness
pull: []
deployments:
- name: nightly
  entrypoint: meta_harness.flows.scheduled.nightly
  work_pool:
    name: meta-harness
  parameters:
    workspace: '{{ $META_HARNESS_WORKSPACE }}'
  schedules:
  - cron: 0 2 * * *
    timezone: UTC
- name: regression
  entrypoint: meta_harness.flows.scheduled.regression
  work_pool:
    name: meta-harness
  parameters:
    workspace: '{{ $META_HARNESS_WORKSPACE }}'
  schedules:
  - cron: 0 6 * * *
    timezone: UTC
- name: compaction
  entrypoint: meta_harness.flows.scheduled.compaction
  work_pool:
    name: meta-harness
  parameters:
    workspace: '{{ $META_HARNESS_WORKSPACE }}'
  schedules:
  - cron: 0 7 * * *
    timezone: UTC
- name: search
  entrypoint: meta_harness.flows.search.search
  work_pool:
    name: meta-harness
  parameters:
    workspace: '{{ $META_HARNESS_WORKSPACE }}'
  schedules: []
- name: evaluate
  entrypoint: meta_harness.flows.stages.evaluate
  work_pool:
    name: meta-harness
  parameters:
    workspace: '{{ $META_HARNESS_WORKSPACE }}'
  schedules: []
- name: analyze
  entrypoint: meta_harness.flows.stages.analyze
  work_pool:
    name: meta-harness
  parameters:
    workspace: '{{ $META_HARNESS_WORKSPACE }}'
  schedules: []
- name: propose
  entrypoint: meta_harness.flows.stages.propose
  work_pool:
    name: meta-harness
  parameters:
    workspace: '{{ $META_HARNESS_WORKSPACE }}'
  schedules: []
