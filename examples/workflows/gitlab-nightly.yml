# Add "include: gitlab-nightly.yml" to .gitlab-ci.yml, and create a pipeline schedule. These jobs
# look for leaks and hidden bugs, rerun the disabled tests, and propose changes to their list, which
# pyproject.toml names: disabled = ["disabled-tests.json"] under [tool.gpushard].
.nightly:
  interruptible: false # A new commit must not cancel the night's run.
  variables: {GPUSHARD_AUTOTUNE: full, GPUSHARD_TIME_BUDGET: "1800"}
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"

leak-check:
  extends: [test, .nightly]
  variables: {GPUSHARD_MODE: mem-leak-check}

rerun-disabled:
  extends: [test, .nightly]
  variables: {GPUSHARD_MODE: rerun-disabled-tests}

stress:
  extends: [test, .nightly]
  variables: {GPUSHARD_MODE: stress}

sanitize: # Its image needs compute-sanitizer on PATH.
  extends: [test, .nightly]
  variables: {GPUSHARD_MODE: sanitize}

nightly-merge:
  extends: [merge, .nightly]
  needs: [leak-check, rerun-disabled, stress, sanitize]

triage:
  extends: .nightly
  needs: [nightly-merge]
  when: always # A finding must not hold up triage.
  before_script: [pip install "$PLUGIN"]
  script: |
    gpushard disabled triage --apply --lookback-hours 24 --default-branch "$CI_DEFAULT_BRANCH"
    if git diff --quiet disabled-tests.json; then exit 0; fi
    git -c user.name=gpushard -c user.email=gpushard@example.invalid \
      commit --message "Update the list of disabled tests" disabled-tests.json
    git push --force --push-option merge_request.create origin HEAD:refs/heads/gpushard-triage
