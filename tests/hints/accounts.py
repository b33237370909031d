"""The hints that have no `Hint` of their own, each under some of its words."""

FOLLOWED_BY = {
    "pass rename={}{}={}": "test_following_the_advice_keeps_adams_moments",
    "Name the config: legacy.load(path, config=...)": "test_a_config_elsewhere_has_to_be_named",
    "Name it: legacy.load(path, config=...)": (
        "test_a_config_is_read_however_it_was_saved_and_wherever_it_lies"
    ),
    "If the results are wrong, pass config={} to legacy.load": (
        "test_pylearn2_flattens_images_as_it_did_at_the_age_of_the_file"
    ),
    "so pass key=jax.random.key(0)": "test_a_random_op_needs_a_key_or_its_numbers_passed_in",
    'Add one with jaxckpt.legacy.register_op("{}"': "test_an_unknown_op_is_named_and_can_be_added",
    'jaxckpt.legacy.register_op("{}", lambda op, *inputs: ...)': (
        "test_an_unknown_op_is_named_and_can_be_added"
    ),
    'jaxckpt.legacy.register_layer("{}"': "test_an_unknown_layer_is_named_and_can_be_added",
    "read each other pytree by its own path, as in jaxckpt.restore({})": (
        "test_both_ways_to_do_without_an_item_give_the_rest"
    ),
    'with jaxckpt.convert(its_path, "new_run/N")': (
        "test_steps_under_any_other_prefix_are_refused_by_name"
    ),
    "call run.rewind with one that jaxckpt ls does not mark": (
        "test_a_trimmed_step_can_be_trimmed_again_and_resume_says_what_it_is"
    ),
    "accept its loss with run.delete({})": "test_a_lost_step_is_a_damaged_one_for_every_call",
    "Put the steps back, or call run.rewind(-1)": (
        "test_a_run_that_has_lost_every_step_does_not_start_afresh_unasked"
    ),
    "Otherwise call run.rewind(-1)": "test_a_copy_without_its_manifests_is_no_new_run",
    "call run.rewind(-1) to delete them and start afresh": (
        "test_if_all_steps_are_damaged_it_never_starts_afresh_unasked"
    ),
    "To go on from the newest step, call run.resume(state)": (
        "test_two_jobs_with_interleaved_steps_do_not_delete_each_others"
    ),
    "read them as a list with jaxckpt.{}": "test_each_piece_of_advice_works",
    "give the template arrays in place of its shapes there, and {}={}": (
        "test_an_abstract_value_needs_an_array_to_go_on_with"
    ),
    "Compose it from its parts, {}: model.function(PATH)": (
        "test_following_the_hint_for_a_class_with_a_mean_gives_its_output"
    ),
    "and go on with the template's, {}={}": "test_each_piece_of_advice_works",
    "jaxckpt.restore({}) gives the arrays that are there": (
        "test_without_its_description_the_error_points_to_the_data"
    ),
    "For the step before it, use jaxckpt.restore({})": (
        "test_a_step_that_lacks_what_the_one_before_has_is_refused"
    ),
    "and no old model. Use jaxckpt.restore": "test_legacy_load_sends_a_checkpoint_to_restore",
    "jaxckpt.legacy.objects gives those bytes": (
        "test_a_model_that_cannot_be_read_leaves_the_other_arrays_to_select"
    ),
    "jaxckpt.restore can select the file's other arrays": (
        "test_a_model_that_cannot_be_read_leaves_the_other_arrays_to_select"
    ),
    'give it to a new run with jaxckpt.convert(run.path({}), "new_run/{}")': (
        "test_a_new_run_goes_on_from_the_trimmed_step"
    ),
    "and lose any after that one, call run.rewind({})": "test_the_whole_step_that_is_named_resumes",
    "with run.delete(step), and rewind again": "test_it_is_allowed_once_no_whole_step_would_go",
    "from inside it with jax.experimental.io_callback": (
        "test_a_traced_step_or_metric_is_saved_from_a_callback"
    ),
    'a template that has its stored dtype, with dtype="like"': (
        "test_a_template_spares_the_leaf_that_would_overflow"
    ),
    "Give each of them its name, as in rename={}": (
        "test_where_nothing_tells_the_order_the_user_does"
    ),
    "in the shapes and dtypes of jaxckpt.inspect(path).tree": (
        "test_no_advice_leads_a_plain_template_to_bare_codes"
    ),
}
"""The test that follows each, and checks the values. A marked test sees that it meets the hint."""

CANNOT_BE_FOLLOWED = {
    "with tf.train.load_checkpoint, and give them to jaxckpt.save": "It needs TensorFlow.",
    "which tf.make_ndarray decodes. Those of any other are in the checkpoint that was saved with "
    "it, for tf.train.load_checkpoint. Give the arrays to jaxckpt.save": "It needs TensorFlow.",
    "caffe.Net(prototxt, caffemodel, caffe.TEST).save_hdf5(path)": "It needs Caffe.",
    "mxnet.nd.load on the .params file through asnumpy(), write them with numpy.savez": (
        "It needs MXNet."
    ),
    "onnx.load(path).graph.initializer through onnx.numpy_helper.to_array, and give the arrays to "
    "jaxckpt.save": "It needs ONNX.",
    "undo that with h5repack": "It needs HDF5's own programs, and the filter's plugin.",
    "For Chainer, load the model and call its to_gpu()": "It needs a GPU, and the CuPy of 2019.",
    "not the model. Run `git lfs pull`": "It needs Git LFS.",
    "not the file itself. Run `git lfs pull`": "It needs Git LFS.",
    "in a Git repository, run `git lfs pull`": "It needs Git LFS.",
    "If it is private, run `hf auth login`": "It needs an account on the hub.",
    "then run `hf auth login`": "It needs an account on the hub.",
}
"""Why not."""

NO_ADVICE = [
    "so there is no second host for local_copies=2",
    "without --history, plot",
    "--history draws every step",
    "--step takes a whole number",
    "--step is for a run",
    "donate=True has already deleted",
    "to={} needs a mesh",
    "which numpy.load would not give back",
    "a torch.export archive",
    "is a torch.distributed.checkpoint without its hidden file",
    "is a torch.distributed.checkpoint without {}",
    "one rank's file of a torch.distributed.checkpoint, and has no names",
    "one rank's file of a torch.distributed.checkpoint, and may hold",
    "only one rank of a torch.distributed.checkpoint",
    "the ranks of a torch.distributed.checkpoint have overwritten",
    "{} takes no {}=.",
    "the default server while TENSORSTORE_GCS_HTTP_URL is set",
    "GOOGLE_APPLICATION_CREDENTIALS of the type",
    "expect={} is not one of",
    "config does not take {}={}",
    "with {}={} has no JAX version",
    "which is all that device='gpu' moves",
    "has {}={}, for an axis",
    "has {}={}, and no placeholder",
    "{}={} will not do",
    "parts, and {}={} has",
    "{}={} is a tuple",
    "keep_state=True is for a legacy file",
    "Waiting for the next run.save",
    "keep_best={} replaces",
    "keep_every={} replaces",
    "as it does in a pathlib.Path",
]
"""These spell what the caller has passed, or name what a file is."""

DROPS_NOTHING = [
    "holds a NUL character. Remove it",
    "Bring back its target, or remove it",
    "is not a regular file. Remove it",
]
"""What these say to remove is no saved data."""
