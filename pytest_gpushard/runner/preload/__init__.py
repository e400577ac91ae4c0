"""Import slow libraries once, in a warm parent process from which the workers are forked.

A forked worker must behave like a new one, and three things see to that:

- By default the parent imports only the modules that we vouch for, and it never keeps
  an import that is unsafe to fork (``recorder``).
- The worker sees a module only once its suite imports that (``watch``).
- Before its first test, the worker checks that its suite has imported them all, under the
  parent's ``conditions``. If not, it is replaced by a worker that has fewer.
"""
