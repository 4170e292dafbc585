import types

import pytest

from ds_peft_patch.wrapping import Call, as_wrapper, wrapped, wrapped_in_subclasses


def target(first, second=2, *rest, third=3, **others):
    return first, second, rest, third, others


@pytest.mark.parametrize(("args", "kwargs"), [((1, 5), {}), ((1,), {"second": 5}), ((), {"first": 1, "second": 5})])
def test_arguments_are_read_and_replaced_however_they_were_passed(args, kwargs):
    call = Call(target, args, kwargs)
    assert [call.get(name) for name in ("first", "second", "third", "unknown")] == [1, 5, 3, None]
    assert call(second=6, third=7, fourth=8) == (1, 6, (), 7, {"fourth": 8})
    assert call() == (1, 5, (), 3, {})


def test_handler_gets_only_the_arguments_that_it_lists():
    wrapper = as_wrapper(lambda call, first, /, third: (first, third, call()[2]), target)
    assert wrapper(target, 1, 2, 9) == (1, 3, (9,))
    with pytest.raises(TypeError, match="target has no argument 'fifth'"):
        as_wrapper(lambda call, fifth: None, target)


def test_another_librarys_wrapper_survives_the_undo():
    owner = types.SimpleNamespace(call=lambda: "original")
    with wrapped(owner, "call", lambda original: f"ours {original()}"):
        below = owner.call
        owner.call = lambda: f"theirs {below()}"
        assert owner.call() == "theirs ours original"
    assert owner.call() == "theirs original"


def test_subclass_that_is_defined_later_is_covered():
    class Base:
        def name(self):
            return "base"

    library = types.SimpleNamespace(use=lambda thing: thing.name())
    with wrapped_in_subclasses(Base, "name", lambda call: call().upper(), (library, "use")):

        class Later(Base):
            def name(self):
                return "later"

        assert library.use(Later()) == "LATER"
    assert (Base().name(), Later().name()) == ("base", "later")
