from kernelgauge.bridge.triton import machine_code
from kernelgauge.bridge.triton.ir_text import pipeline_depths

SASS = """
	//## File "/project/op.py", line 3
        /*0000*/                   MOV R0, R1 ;
        /*0010*/              @!P0 BRA `(.L_x_2) ;
.L_x_0:
	//## File "/project/op.py", line 5
        /*0020*/                   LDG.E R2, desc[UR4][R4.64] ;
        /*0030*/                   LDG.E R3, desc[UR4][R6.64] ;
        /*0040*/                   BRA.U UP0, `(.L_x_0) ;
.L_x_1:
	//## File "/project/op.py", line 6
        /*0050*/                   STG.E desc[UR4][R4.64], R2 ;
        /*0060*/                   EXIT ;
.L_x_2:
        /*0070*/                   MUFU.RCP R2, R2 ;
        /*0080*/                   BRA `(.L_x_1);
        /*0090*/                   NOP;
"""
PTX = """
	.file	1 "/project/op.py"
$L__BB0_1:
	.loc	1 5 9
	@%p1 ld.global.b32 { %r1 }, [ %rd1 + 0 ];
	@%p2 bra 	$L__BB0_1;
	ret;
"""


def test_a_slow_path_that_jumps_back_is_no_loop():
    code = machine_code.read_instructions(SASS, machine_code.SASS)
    assert [item.line for item in code if item.loop is not None] == [5, 5, 5]
    assert len(code) == 9


def test_a_loop_that_ptxas_unrolled_is_counted_by_the_trip():
    code = machine_code.read_instructions(SASS, machine_code.SASS)
    before = machine_code.read_instructions(PTX, machine_code.PTX)
    assert list(machine_code._unrolling(code, before).values()) == [2]


def test_warps_that_only_load_run_ahead_by_their_buffers():
    ttgir = """
    %a = ttg.local_alloc : () -> !ttg.memdesc<3x128x64xf16, #shared, #smem, mutable> loc(#loc1)
    ttg.warp_specialize(%a)
    partition0(%b) num_warps(1) {
      scf.for %k = %c0 to %n step %c1 {
        ttng.async_tma_copy_global_to_local %desc[%k] %b loc(#loc1)
      } loc(#loc2)
    } loc(#loc2)
#loc1 = loc("/project/op.py":7:1)
"""
    assert pipeline_depths(ttgir) == [(7, 3)]
