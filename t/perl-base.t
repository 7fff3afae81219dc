#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';

# The helper on a host that has only Debian's perl-base. t/live/node.t fails over with it.

use Compress::Raw::Zlib ();
use IPC::Open2 'open2';
use Path::Tiny 'tempdir';
use Test::More;
use Time::HiRes qw(CLOCK_MONOTONIC clock_gettime);
use Regent::Node::Bundle;
use Regent::Node::Crc32;
use Regent::Node::Json ();
use Regent::Test;
use Regent::Util::Json qw(boolean from_json to_json);

my $EVERY_BYTE = join '', map { chr } 0 .. 255;

# What a Perl with nothing else prints, given the helper's program and then $input.
sub bare_perl ($program, $input = '') {
    needs(q{Debian's perl-base}, scalar grep { m{/perl-base\z} } @INC);
    my $pid = open2(my $from, my $to, $^X, qw(-It/lib -MRegent::Test::PerlBase -e), Regent::Node::Bundle::LOADER);
    local $SIG{PIPE} = 'IGNORE';
    print {$to} length($program), "\n", $program, $input;
    close $to;
    my @lines = readline $from;
    waitpid $pid, 0;
    return @lines;
}

subtest 'JSON' => sub {
    my $data = {
        text        => $EVERY_BYTE,
        long        => qq{a"\n} x 70_000,
        numbers     => [0,     -1,  0.25,  1e-7, 18_446_744_073_709_551_615],
        digits      => ['007', '5', '1e3', ''],
        nested      => [[],    {},  [undef, { '' => undef }]],
        $EVERY_BYTE => 1,
    };
    my $there = Regent::Node::Json::from_json(to_json($data) . "\n");
    my $back  = Regent::Node::Json::to_json($there);
    ok to_json(from_json($back)) eq to_json($data), 'values go there and back, numbers as numbers and text as text';
    unlike $back, qr/\n/, 'on one line';
    ok !utf8::is_utf8($there->{text}), 'a path stays the bytes that it was';
    is_deeply Regent::Node::Json::from_json(to_json([boolean(1), boolean(0)])), [1, 0], 'booleans';
    is Regent::Node::Json::to_json([!!1, !!0, 9**9**9]), '[1,"","Inf"]', 'what JSON has no number for is text';
    ok !eval { Regent::Node::Json::from_json($_); 1 }, "refused: $_"
        for '', '{"a":1', '[1 2]', '"a', '{"a"}', '[1,]', '1x';
};

subtest 'CRC32' => sub {
    my @texts = map { substr $EVERY_BYTE x 9, 200, $_ } 0 .. 17, 2001;
    for my $so_far (0, 0xdead_beef) {
        is_deeply [map { Regent::Node::Crc32::crc32_in_perl($_, $so_far) } @texts],
            [map { Compress::Raw::Zlib::crc32($_, $so_far) } @texts], "as zlib's, from $so_far";
    }
};

subtest 'the clock' => sub {
    my $program = Regent::Node::Bundle::program() =~ s/Regent::Node::Helper->serve;/print Regent::Node::Guard::_now()/r;
    my $before  = clock_gettime(CLOCK_MONOTONIC);
    my ($now)   = bare_perl($program);
    ok $now && $before <= $now && $now <= clock_gettime(CLOCK_MONOTONIC), 'is that of Time::HiRes';
};

subtest 'the helper answers' => sub {
    my $home = tempdir;
    $home->child("data/$_")->touchpath for qw(old .regent-copy/ibdata1 .regent-copy/app/writes.ibd);
    my @requests = (
        { verb => 'hello', args => { workdir => "$home", name => 'db1' } },
        { verb => 'swap_datadir', args => { datadir => "$home/data", number => 1, pid_file => "$home/pid" } },
    );
    my @replies = bare_perl(Regent::Node::Bundle::program(), join '', map { to_json($_) . "\n" } @requests);
    is_deeply [map { from_json($_)->{result} } @replies], [{ number => 0 }, {}], 'each request' or diag @replies;
    ok $home->child('data/app/writes.ibd')->exists, 'and does the work';
};

done_testing;
