package Regent::Test::Simulation::Batch;

use v5.26;
use warnings;
use experimental 'signatures';

# Runs many simulated histories.

use Cpanel::JSON::XS qw(decode_json encode_json);
use Exporter 'import';
use POSIX '_exit';
use Regent::Test::Simulation;

our @EXPORT_OK = qw(histories);

use constant BATCH => 25;

sub _history ($seed, %fixed) {
    my $run    = Regent::Test::Simulation->new(%fixed, seed => $seed, verbose => $ENV{VERBOSE});
    my @broken = eval { $run->run };
    @broken = ("no bug: $@") if $@;
    return {
        broken => @broken ? $run->description . ": $broken[0]" : undef,
        map { $_ => $run->$_ // '' } qw(plot second_fault struck_in)
    };
}

# In batches, two processes at a time: the managers that a history kills are never cleaned up.
sub histories ($seeds, %fixed) {
    my @seeds = @$seeds;
    my (@running, @results);
    while (@seeds || @running) {
        while (@seeds && @running < ($ENV{JOBS} // 2)) {
            my @batch = splice @seeds, 0, BATCH;
            my $pid   = open(my $pipe, '-|') // die "fork: $!";    ## no critic (BriefOpen)
            if (!$pid) {
                syswrite STDOUT, encode_json([map { _history($_, %fixed) } @batch]);
                _exit(0);
            }
            push @running, $pipe;
        }
        push @results, decode_json(scalar readline shift @running)->@*;
    }
    return @results;
}

1;
