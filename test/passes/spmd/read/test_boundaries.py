"""What a program shares with its caller and its host."""

import re

import pytest

from partitioning import assert_right, collectives, partitioned


def boundary(text, **options):
    return re.findall(r'dtensor.sharding = "(.*?)"', partitioned(text, **options))


def test_propagation_fills_the_open_dimensions_of_arguments_and_results():
    text = """sdy.mesh @m = <["x"=2, "y"=2]>
        func.func @main(%a: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {"y"}]>},
                        %b: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@m, [{?}, {}]>})
            -> (tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {?}]>}) {
          %0 = stablehlo.add %a, %b : tensor<8x8xf32>
          return %0 : tensor<8x8xf32> }"""
    tiles, rows = "{devices=[2,2]<=[4]}", "{devices=[2,1,2]<=[4] last_tile_dim_replicate}"
    assert boundary(text) == [tiles, rows, tiles] and collectives(text) == []
    assert_right(text)


def transfers(sharding=""):
    host = "channel_handle = #stablehlo.channel_handle<handle = {}, type = {}>, is_host_transfer = true"
    return f"""func.func @main(%a: tensor<8xf32> {{mhlo.sharding = "{{devices=[4]<=[4]}}"}}) -> tensor<8xf32> {{
        %t = stablehlo.create_token : !stablehlo.token
        %s = "stablehlo.send"(%a, %t) {{{host.format(1, 2)}{sharding}}}
          : (tensor<8xf32>, !stablehlo.token) -> !stablehlo.token
        %r:2 = "stablehlo.recv"(%s) {{{host.format(2, 3)}{sharding}}}
          : (!stablehlo.token) -> (tensor<8xf32>, !stablehlo.token)
        return %r#0 : tensor<8xf32> }}"""


@pytest.mark.parametrize("sharding", ["", "{replicated}", "{maximal device=2}"])
def test_one_device_talks_to_the_host(sharding):
    text = partitioned(transfers(f', mhlo.sharding = "{sharding}"' if sharding else ""))
    guarded = re.findall(r'(?s)"stablehlo.case".*?after_all.*?"stablehlo.(send|recv)"', text)
    assert guarded == ["send", "recv"] == re.findall(r"stablehlo.(send|recv)", text)
    assert text.index("dtensor.all_reduce") > text.index("stablehlo.recv"), "the others get the value from that device"


def test_each_device_of_a_manual_region_talks_to_the_host():
    text = transfers(', mhlo.sharding = "{manual}"').replace("{devices=[4]<=[4]}", "{manual}")
    text = text.replace(") -> tensor<8xf32> {", ') -> (tensor<8xf32> {mhlo.sharding = "{manual}"}) {')
    assert "stablehlo.case" not in partitioned(text, num_partitions=4)
