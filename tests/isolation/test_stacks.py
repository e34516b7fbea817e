from tests.loaders import run_script


def test_a_collection_cannot_let_a_thread_end_while_its_stack_is_read():
    output = run_script("""
        import gc, threading
        from threadloader.isolation.stacks import stack_of

        def descend(depth):
            return descend(depth - 1) if depth else (deep.set(), leave.wait())

        def finalizer(*_):
            if threading.current_thread() is not thread:
                leave.set(), thread.join()

        depths = []
        for threshold in range(20, 60):
            deep, leave = threading.Event(), threading.Event()
            (thread := threading.Thread(target=descend, args=[800])).start()
            deep.wait(), gc.collect(0), gc.set_threshold(threshold), gc.callbacks.append(finalizer)
            stack = stack_of(thread)
            gc.callbacks.clear(), finalizer()
            depths.append(sum(frame.f_code.co_name == "descend" for frame, _ in stack))
        print(max(depths), gc.isenabled(), stack_of(thread))
    """)
    assert output.split() == ["801", "True", "[]"]
