#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# About 8 GB of memory.

use lib 't/lib';
use List::Util 'max';
use Test::More;
use Regent::Test::Fleet;

my $fleet = Regent::Test::Fleet->new;
$fleet->add(sprintf('cluster%02d', $_), options => { innodb_log_file_size => '4M', innodb_buffer_pool_size => '8M' })
    for 1 .. 50;
$fleet->start;
my @records = $fleet->lose_a_rack(10);
note sprintf 'the slowest opened its primary %.2f s after the crash was seen',
    max map { $_->{detected_in} + $_->{opened_after} } @records;
$fleet->service->stop;

done_testing;
