#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Outside programs: hooks, and init_conf_load_script.

use lib 't/lib';
use Path::Tiny qw(path tempdir);
use Test::More;
use Regent::Config;
use Regent::Route::Script 'run_script';
use Regent::Test::Util 'wait_until';
use Regent::Util::Log;

my $directory = tempdir;

sub hook ($shell, %more) {
    my ($log, @lines) = Regent::Util::Log->new(silent => 1);
    $log->add_listener(sub ($, $text) { push @lines, $text });
    my %script = (name => 'hook', command => "$shell #", arguments => [], seconds => 60, log => $log, secrets => []);
    my $code   = eval { run_script(%script, %more)->get } // "$@";
    return ($code, @lines);
}

sub load ($script) {
    my $file = $directory->child('app.cnf');
    $file->spew("[server default]\ninit_conf_load_script=$script\n", map { "[server$_]\nhostname=127.0.0.$_\n" } 1, 2);
    return eval { Regent::Config->load("$file") } // "$@";
}

sub has_gone ($pid_file) {
    my $stat = '/proc/' . int($pid_file->slurp) . '/stat';
    return wait_until 'the process has gone', sub { !-e $stat || path($stat)->slurp =~ /\) Z/ }, 10;
}

subtest 'a long output is logged as its start and its end' => sub {
    my ($code, @lines) = hook('echo first; yes | head -n 100000; echo the error >&2; exit 3');
    is $code, 3, 'the exit code';
    is_deeply [@lines[0, -1]], ['hook: first', 'hook: the error'], 'both ends';
    is scalar(grep { /cut/ } @lines), 1, 'the cut is marked';
    cmp_ok scalar @lines, '<', 200, 'and the rest left out';
    is_deeply [hook('seq 100')], [0, map { "hook: $_" } 1 .. 100], 'a short one is whole';
};

subtest 'no part of a secret shows, wherever the cut falls' => sub {
    for my $shift (0 .. 5) {
        my $print = "printf %${shift}s; yes SECRET | tr -d '\\n' | head -c 120000; printf %${shift}s";
        my (undef, @lines) = hook($print, secrets => [qw(SEC SECRET)]);
        unlike "@lines", qr/[A-Z]/, "shifted by $shift";
    }
};

subtest 'a hook that prints without end, and ignores TERM' => sub {
    my $pid = $directory->child('child');
    my ($error, @lines) = hook("trap '' TERM; sleep 100 & echo \$! > $pid; yes", seconds => 1);
    like $error, qr/did not end within 1 s/, 'fails at its deadline';
    ok has_gone($pid), 'with its children';
};

subtest 'a hook may leave a daemon that goes on printing' => sub {
    my ($go, $done) = map { $directory->child($_) } qw(go done);
    my ($code) = hook("(while [ ! -e $go ]; do sleep 0.02; done; seq 100000 && touch $done) & true");
    is $code, 0, 'nobody waits for it';
    $go->touch;
    ok wait_until('it has printed', sub { -e $done }), 'and it lives';
};

subtest 'init_conf_load_script' => sub {
    my $pid = $directory->child('holder');
    is load("echo user=u; sleep 5 && echo user=late & echo \$! > $pid")->get('user'), 'u',
        'a child that holds the output is not waited for';
    ok has_gone($pid), 'and is ended';
    like load(q{yes '' | head -c 9000000}), qr/line 2: init_conf_load_script printed more than/, 'too much output';
    like load('exit 4'),                    qr/failed with status 4/,                            'a failure';
};

subtest 'a child is given up just after it has ended' => sub {
    my $file    = Path::Tiny->tempfile;
    my $loop    = Regent::Util::Async::loop();
    my $running = $loop->run_process(command => ['sh', '-c', 'sleep 2 & echo $$ > "$0"', "$file"]);
    $loop->loop_once(0.01) while !-s $file || kill 0, $file->slurp =~ s/\s+//r;
    ok eval { $running->cancel; 1 }, 'that is no error' or diag $@;
};

done_testing;
