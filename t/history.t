#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# A long history is read a page at a time, and pruned only as far as it is safe.

use lib 't/lib';
use Path::Tiny 'tempdir';
use Test::More;
use Regent::Cluster;
use Regent::Config;
use Regent::Service::Pruner;
use Regent::Service::Watcher;
use Regent::Test::Case 'scenario';
use Regent::Test::Process;
use Regent::Test::Records qw(stored_ids write_records);
use Regent::Util::Json 'public_json';

my $directory = tempdir;

sub cluster_with ($name, $setting) {
    my $file = $directory->child("$name.cnf");
    $file->spew(
        "[server1]\nhostname=127.0.0.1\nport=1\nmanager_workdir=$directory\n$setting\n[server2]\nhostname=127.0.0.1\nport=2\n"
    );
    return Regent::Cluster->new(config => Regent::Config->load("$file", global => '/dev/null'));
}

sub history (@arguments) {
    return Regent::Test::Process->start($directory, ['regent', 'history', "--conf=$directory/app.cnf", @arguments])
        ->finish;
}

sub ids_in ($page) {
    return [map { $_->{id} } $page->{operations}->@*];
}

scenario 'pages' => sub {
    my $cluster = cluster_with(app => '');
    is history('--json')->stdout, public_json({ operations => [], unreadable => [] }), 'an empty history, as JSON';
    my @ids = write_records($cluster->store->directory, 120);
    $directory->child("app.regent/history-$ids[0].json")->spew('{');
    is history('--json')->stdout, public_json($cluster->history->latest->get), 'JSON has all of it, in one document';

    my $table = history();
    is_deeply [$table->stdout =~ /^(\d\S+)/mg], [@ids[20 .. 119]], 'the table has the newest hundred';
    like $table->stderr, qr/--before \Q$ids[20]/, 'and says how to go on';
    my $page = history('--json', '--limit=2', "--before=$ids[20]")->json;
    is_deeply [ids_in($page), $page->{next_before}], [[@ids[18, 19]], $ids[18]], 'an earlier page';
    is history('last', '--json')->json->{id}, $ids[-1], 'the last record';
    like history('--limit=0')->stderr, qr/--limit takes/, 'a bad limit';
};

scenario 'pruning' => sub {
    my $cluster = cluster_with(pruned => 'history_keep=2');
    my $watcher = Regent::Service::Watcher->new(cluster => $cluster, state => 'standby');
    my @ids     = write_records($cluster->store->directory, 8);
    my $left    = sub ($pruning = $watcher) {
        Regent::Service::Pruner->new(watcher => $pruning)->prune->get;
        [stored_ids($cluster->store->directory)];
    };
    my $keeper = Regent::Service::Watcher->new(cluster => cluster_with(pruned => ''), state => 'watching');
    $keeper->manager->has_journal(0);
    is_deeply $left->($keeper), \@ids, 'by default nothing goes';
    is_deeply $left->(),        \@ids, 'nor on a standby';
    $watcher->state('watching');
    is_deeply $left->(), \@ids, 'nor while there may be a journal';
    $watcher->manager->has_journal(0);
    $watcher->doubt({ name => 'suspect' });
    is_deeply $left->(), \@ids, 'nor while the primary is in doubt';
    $watcher->doubt(undef);

    my $memory = $cluster->memory;
    my $rescue = $directory->child("pruned.regent/$ids[3]-1.binlog")->touch;
    $memory->mark(deposed => 'db1:3306', { operation => $ids[0] });
    $memory->save->get;
    $memory->mark(deposed => 'db1:3306', undef);
    $memory->mark(behind  => 'db2:3306', { operation => $ids[1] });
    $memory->set(closed => { operation => $ids[2] });
    is_deeply $left->(), [@ids[0, 1, 2, 6, 7]], 'the newest stay, and those that the memory refers to, saved or not';
    ok -e $rescue, 'as do rescued transactions';
    $memory->save->get;
    is_deeply $left->(), [@ids[1, 2, 6, 7]], 'a record goes once nothing refers to it';
};

done_testing;
