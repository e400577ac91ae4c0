<?xml version="1.0" encoding="utf-8"?>
<testsuites>
  <testsuite name="pytest" tests="2" skipped="1" time="1.4">
    <testcase classname="tests.test_dot.TestDot" file="tests/test_dot.py" name="test_shapes[64-float16]" time="1.370"/>
    <testcase classname="tests.test_dot" file="tests/test_dot.py" name="test_peak_memory" time="0.001">
      <skipped type="pytest.skip" message="needs a GPU"/>
    </testcase>
  </testsuite>
</testsuites>
