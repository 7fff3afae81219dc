package Regent::Test;

use v5.26;
use warnings;
use experimental 'signatures';

# What the live tests share: getting a sandbox or skipping, and the assertions on data.

use Exporter 'import';
use Test::More;
use Regent::Test::Sandbox;
use Regent::Test::Software;
use Regent::Test::Util qw(program wait_until);

our @EXPORT = qw(sandbox needs in_full is_intact insert_rows wait_until);    ## no critic (ProhibitAutomaticExportation)

# Skips the test, or the subtest. In CI that is a failure.
sub needs ($what, $is_there) {
    return                     if $is_there;
    die "CI must have $what\n" if $ENV{CI};
    return plan skip_all => "needs $what";
}

# Further variants of a scenario, for which the everyday run has no time.
sub in_full (@variants) { return $ENV{FULL} || $ENV{ONLY} ? @variants : () }

sub sandbox (%options) {
    needs("the server $_; run tools/setup", scalar Regent::Test::Software->find($_))
        for $options{software} // 'mariadb', map { $_->{software} // () } values(($options{each} // {})->%*);
    needs('sshd; run tools/setup', program('sshd'));
    return Regent::Test::Sandbox->new(%options);
}

# One transaction for each row, outside the range that writers use.
sub insert_rows ($database, $count) {
    state $id = 0;
    return $database->sql(map { 'INSERT INTO app.writes VALUES (' . --$id . q{, 'inserted by a test')} } 1 .. $count);
}

# $expected: writer, primaries (in the order that they took writes; the last is the primary now), replicas, rows.
sub is_intact ($box, %expected) {
    local $Test::Builder::Level = $Test::Builder::Level + 1;
    my ($writer, $primary) = ($expected{writer}, $expected{primaries}[-1]);
    if ($writer) {
        $writer->await_acks(3, $primary);
        $writer->stop;
        is scalar($writer->missing_on($primary)), 0, 'no acknowledged write is missing';
        is_deeply [$writer->writers], [map { "$_" } $expected{primaries}->@*], 'there was one writer at a time';
    }
    is $primary->value('SELECT COUNT(*) FROM app.writes WHERE id < 0'), $expected{rows},
        "all $expected{rows} rows are there"
        if defined $expected{rows};
    ok $primary->is_writable, "$primary is writable";
    $box->await_replicas($primary, $expected{replicas}->@*);
    is_deeply $_->checksums, $primary->checksums, "$_ follows it, with the same checksums" for $expected{replicas}->@*;
    ok !$_->is_writable, "$_ is read-only" for $expected{replicas}->@*;
    return;
}

1;
