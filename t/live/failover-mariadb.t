#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Test::More;
use Regent::Test::Scenario qw(relay_logs_only staggered_crash);

my %statements = (options => { binlog_format => 'STATEMENT' });

subtest 'file/position, statements' => sub { staggered_crash(%statements) };
subtest 'GTID, rows, parallel'      => sub { staggered_crash(gtid => 1, workers => 4) };
subtest 'no checksums, no logged updates' =>
    sub { staggered_crash(gtid => 1, options => { binlog_checksum => 'NONE', log_slave_updates => 0 }) };
subtest 'host lost: file/position, parallel' => sub { relay_logs_only(workers => 4) };
subtest 'host lost: GTID, no annotations' =>
    sub { relay_logs_only(gtid => 1, options => { replicate_annotate_row_events => 0 }) };

done_testing;
