#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# When an alert is sent, on a modelled clock.

use lib 't/lib';
use Path::Tiny 'path';
use Test::More;
use Regent::Config::Alerts 'alert_kind';
use Regent::State::Alerts;
use Regent::State::Memory;
use Regent::Test::Model::World;
use Regent::Util::Log;

my $world = Regent::Test::Model::World->new(hosts => [], now => 1000);
local $Regent::Util::Async::CLOCK = $world;

my @sent;

sub alerts ($memory = Regent::State::Memory->new) {
    @sent = ();
    my $deliver = sub ($message) { push @sent, $message; Future->done };
    return Regent::State::Alerts->new(
        name    => 'app',
        memory  => $memory,
        log     => Regent::Util::Log->new(silent => 1),
        deliver => $deliver
    );
}

sub states () {
    return join ' ', map { $_->{state} } @sent;
}

for my $period (3, 20, 100) {
    my $alerts = alerts();
    for (1 .. 3600 / (2 * $period)) {
        $alerts->raise('server db1', 'db1 cannot be reached');
        $world->run_for($period);
        $alerts->clear('server db1');
        $world->run_for($period);
    }
    $world->run_for(600);
    like states, qr/\A(?:firing resolved ?){1,6}\z/,
        "an hour of flapping every $period s makes a few alerts, each cleared";
}

subtest 'one problem is one alert' => sub {
    my $alerts = alerts();
    $alerts->raise('server db1', 'db1 cannot be reached');
    $alerts->clear('server db1');
    $world->run_for(10);
    is states, '', 'a blip is none';

    $alerts->raise(diagnosis => "it is slow, $_", 'warning') for 'a' .. 'z';
    is states, 'firing', 'other words are no news';
    $alerts->raise(diagnosis => q{it is gone. Run 'regent failover'});
    is_deeply [$sent[-1]->@{qw(key severity next)}], ['app/diagnosis', 'error', 'regent failover'],
        'a higher severity is';
    $alerts->clear_ended(1);
    is_deeply [$sent[-1]->@{qw(key state message)}], ['app/diagnosis', 'resolved', 'cleared: it is gone'],
        'the all-clear has its key';
};

subtest 'the next manager clears what the last one raised' => sub {
    my $memory = Regent::State::Memory->new;
    alerts($memory)->raise(store => 'the disk is full');
    my $next = alerts($memory);
    $next->adopt;
    $next->raise(store => 'the disk is full');
    is states, '', 'and does not repeat it';
    $next->clear('store');
    is states, 'resolved', 'cleared';
    is_deeply $memory->data->{alerts}, {}, 'and forgotten';
};

my $code = '';
path('lib/Regent')->visit(sub ($file, $) { $code .= $file->slurp_raw if $file->is_file }, { recurse => 1 });
my @raised = $code =~ /(?:->alert|->set_all)\(\s*["']?([a-z_]+)/g;
cmp_ok scalar @raised, '>', 40, 'the code raises alerts';
is_deeply [
    grep {
        !eval { alert_kind($_) }
    } @raised
    ],
    [], 'each of a known kind';

done_testing;
