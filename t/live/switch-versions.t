#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Test::More;
use Regent::Test::Scenario 'switches';

subtest 'MariaDB, file/position, semi-sync' => sub { switches(3, semisync => 1) };
subtest 'MariaDB, GTID'                     => sub { switches(3, gtid     => 1,     workers  => 4) };
subtest 'MariaDB, a semi-sync pair'         => sub { switches(2, gtid     => 1,     semisync => 1, size => 2) };
subtest '8.0, file/position'                => sub { switches(3, software => '8.0', workers  => 4) };
subtest '8.0, GTID, semi-sync'              => sub { switches(3, software => '8.0', gtid     => 1, semisync => 1) };
subtest '8.4, file/position, two acks'      => sub { switches(3, software => '8.4', semisync => 2, workers  => 4) };
subtest '8.4, GTID'                         => sub { switches(3, software => '8.4', gtid     => 1, workers  => 4) };

done_testing;
