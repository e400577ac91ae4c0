# Save this as .gitlab-ci.yml. The timings and the disabled list are committed.
default:
  before_script:
    - pip install -r requirements-ci.txt

test:
  tags: [gpu]
  parallel: 2
  script:
    - exec pytest --shard auto --reruns 2 --gpushard-disabled=disabled-tests.json
  artifacts:
    when: always
    paths: [.gpushard/runs]

merge:
  needs: [test]
  when: always
  script:
    - gpushard merge --junit report.xml --update-timings
  artifacts:
    when: always
    paths: [gpushard-timings.json]
    reports: {junit: report.xml}
