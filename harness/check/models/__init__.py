"""`kg.assert_modules_match`: judge a patched model against its plain twin, module by module.

Both models run once while their calls are recorded (`recording`), and calls that take and give the
same things are paired (`pairing`). Each pair becomes a *piece* (`pieces`): the module's own code,
with the twin's values in place of what its paired children return. What it passes to those children
counts among its results. So no error travels from one piece to another, and the judge sees each
operator once, however deep the model is.
"""
