#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# What the release with stored format 1 wrote opens whole, and each of its journals is finished or undone.
# xt/upgrade.t does the same with that release itself, on real servers.

use Path::Tiny qw(path tempdir);
use Test::More;
use Regent::Decide::Recovery 'recovery';
use Regent::Decide::Status 'status_of';
use Regent::Operation::Report 'report_lines';
use Regent::State::History;
use Regent::State::Journal;
use Regent::State::Memory;
use Regent::State::Store;
use Regent::Util::Json 'from_json';

my $FIXTURES = path('t/fixtures/format-1');

local $SIG{__WARN__} = sub ($warning) { fail "Perl warns: $warning" };

# By the step after which the manager was killed.
my %FAILOVER = (
    map({ $_ => 'undo' } qw(lock freeze decide)),
    map({ $_ => 'go_on freeze' } qw(fence collect power_off catch_up park confirm)),
    map({ $_ => 'go_on promote' } qw(promote open)),
    map { $_ => 'go_on repoint' } qw(repoint events),
);
my %EXPECTED = (
    failover             => \%FAILOVER,
    'failover-host-lost' => \%FAILOVER,
    switch               => {
        map({ $_ => 'no journal' } qw(lock prepare)),
        map({ $_ => 'undo' } qw(withdraw block catch_up)),
        map { $_ => 'go_on open' } qw(promote open retire repoint events),
    },
);

sub store_like ($directory) {
    state @copies;
    push @copies, tempdir;
    $_->copy($copies[-1]) for $directory->children(qr/\.json\z/);
    return Regent::State::Store->new(directory => "$copies[-1]");
}

sub as_written ($file) { return from_json($file->slurp_raw) }

sub memory_in ($directory) {
    my $memory  = Regent::State::Memory->new(store => store_like($directory));
    my $written = as_written($directory->child('state.json'));
    $memory->load->get;
    is_deeply { $memory->data->%{ keys %$written } }, $written, "$directory: the memory opens whole";
    return $memory->data;
}

for my $directory ($FIXTURES, $FIXTURES->child('etcd')) {
    my @written = map { as_written($_) } sort $directory->children(qr/\Ahistory-/);
    my $found   = Regent::State::History->new(store => store_like($directory))->latest->get;
    is scalar @written, 5, "$directory has five operations";
    is_deeply $found, { operations => \@written, unreadable => [] }, 'which are listed whole';
    like join("\n", report_lines($_)), qr/\Q$_->{id}/, "the $_->{kind} is shown" for $found->{operations}->@*;
    memory_in($directory);
}

for my $kind (sort keys %EXPECTED) {
    for my $cut (sort $FIXTURES->child($kind)->children) {
        for my $directory ($cut, $cut->child('etcd')) {
            my $snapshot = { as_written($cut->child('snapshot.json'))->%*, memory => memory_in($directory) };
            my $journal  = store_like($directory)->get('journal')->get;
            my $recovery = $journal && recovery(Regent::State::Journal::reopened($journal), $snapshot);
            my $outcome  = $journal ? join ' ', grep { defined } @$recovery{qw(action step)} : 'no journal';
            is $outcome, $EXPECTED{$kind}{ $cut->basename }, "$directory: $outcome";
            ok status_of($snapshot)->{primary}, 'and the status knows the primary';
        }
    }
}

subtest 'the journal has only declared fields' => sub {
    my $record = Regent::State::Journal::declared({ kind => 'failover' });
    ok !eval { $record->{winer} = 1 }, 'an undeclared one cannot be written';
    ok !eval { my $x = $record->{winer}; 1 }, 'nor read';
    my $later = Regent::State::Journal::reopened({ kind => 'switch', step => 'block', from_a_later_release => 1 });
    is $later->{from_a_later_release}, 1, 'a stored one is kept';
};

done_testing;
