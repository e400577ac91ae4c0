workflow:
  rules: [if: $CI_MERGE_REQUEST_IID, if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH]
variables:
  PLUGIN: git+https://gitlab.com/OWNER/pytest-gpushard
  GPUSHARD_DEFAULT_STORE: git
default: {image: "python:3.13", interruptible: true}
test:
  tags: [gpu]
  parallel: 2
  variables: {GPUSHARD_CACHE_DIR: .gpushard/kernels-kept, GPUSHARD_AUTOTUNE: reuse}
  timeout: 60m # GitLab uploads nothing after this, so pytest gets less.
  before_script: [pip install -r requirements-ci.txt, pip install "$PLUGIN"]
  script: exec timeout --foreground -k 1m 45m pytest --shard auto --gpushard-resume --reruns 2
  artifacts: {paths: [.gpushard/runs], when: always}
  cache: # The receipts, for a retried job, and the compiled kernels.
    - {key: $CI_PIPELINE_ID-$CI_JOB_NAME_SLUG, paths: [.gpushard/runs], when: always}
    - key: kernels-$CI_JOB_NAME_SLUG-$CI_COMMIT_REF_SLUG$CI_MERGE_REQUEST_IID
      fallback_keys: [kernels-$CI_JOB_NAME_SLUG-$CI_DEFAULT_BRANCH]
      paths: [.gpushard/kernels-kept]
merge:
  needs: [test]
  when: always
  before_script: [pip install "$PLUGIN"]
  script: gpushard merge --push --junit report.xml --html report.html
  artifacts: {paths: [report.html], reports: {junit: report.xml}, when: always}
