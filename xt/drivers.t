#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';

# A cross-section of the live tests, with Regent on each build of DBD::mysql that tools/setup-extra makes. The tests'
# own connections stay on the system's. DRIVER=oracle picks builds by name.

use Test::More;
use Regent::Test;
use Regent::Test::Software;

local $ENV{FULL} = 1;
my @FILES = map { "t/live/$_.t" } qw(login detection failover-mysql switch-versions);

for my $name (grep { $_ =~ ($ENV{DRIVER} // '.') } qw(oracle-8.0 oracle-8.4 mariadb-3.4)) {
    subtest $name => sub {
        my $build = Regent::Test::Software::cache()->child("driver-$name");
        needs("tools/setup-extra driver-$name", $build->child('complete')->exists);
        local $ENV{REGENT_DRIVER} = "$build/perl";
        for my $file (@FILES) {
            open my $run, '-|', $^X, '-Ilib', $file or die "cannot run $file: $!";
            my @failures = grep { /^\s*not ok/ } readline $run;
            ok close($run), $file or diag @failures;
        }
    };
}

done_testing;
