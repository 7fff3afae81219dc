#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# A log never waits for its reader, and tells what it has dropped.

use lib 't/lib';
use Fcntl qw(O_NONBLOCK O_RDONLY);
use IO::Socket::UNIX;
use Path::Tiny 'tempdir';
use POSIX  qw(_exit mkfifo);
use Socket qw(AF_UNIX SOCK_DGRAM SOCK_STREAM);
use Test::More;
use Regent::Test::Util qw(has_ended wait_until);

my $directory = tempdir;
my $program   = <<'PERL';
    use Regent::Util::Async 'loop';
    use Regent::Util::Log;
    my ($count, $written, %where) = @ARGV;
    my $log = Regent::Util::Log->new(%where);
    $log->info("line $_ " . '.' x 200) for 1 .. $count;
    loop;
    $log->info('the end');
    mkdir $written;
    loop->loop_once(0.01) while $count > 1000 && -e $written;
PERL

# Each returns the log's arguments, the writer's standard error, and how to get a reader.
my %KINDS = (
    pipe => sub ($) {
        pipe my $reader, my $writer or die $!;
        return ([], $writer, sub { $reader });
    },
    socket => sub ($) {
        socketpair my $reader, my $writer, AF_UNIX, SOCK_STREAM, 0 or die $!;
        return ([], $writer, sub { $reader });
    },
    fifo => sub ($path) {
        mkfifo $path, oct 600;
        return ([file => $path], \*STDERR, sub { sysopen my $reader, $path, O_RDONLY | O_NONBLOCK or die $!; $reader });
    },
    syslog => sub ($path) {
        my $reader = IO::Socket::UNIX->new(Type => SOCK_DGRAM, Local => $path);
        return ([syslog => $path], \*STDERR, sub { $reader });
    },
);

# Nothing is read until every line has been logged. With few lines, the writer is then already on its way out.
sub logged ($kind, $count) {
    my ($where, $stderr, $open) = $KINDS{$kind}->("$directory/$kind$count");
    my $written = "$directory/written";
    my $pid     = fork // die $!;
    if (!$pid) {
        open STDERR, '>&', $stderr or _exit(1) if $stderr != \*STDERR;
        exec qw(setpriv --pdeathsig KILL), $^X, '-Ilib', '-e', $program, $count, $written, @$where or _exit(1);
    }
    wait_until 'the lines are logged', sub { -e $written }, 20;
    my ($reader, $text) = ($open->(), '');
    $reader->blocking(0);
    wait_until 'the last line is read',
        sub { 1 while sysread $reader, $text, 65_536, length $text; $text =~ /the end/ };
    rmdir $written;
    wait_until 'the writer ends', sub { has_ended($pid) };
    return $text;
}

for my $kind (sort keys %KINDS) {
    subtest $kind => sub {
        is_deeply [logged($kind, 1000) =~ /line (\d+) \.{200}$/mg], [1 .. 1000], 'a late reader gets all, in order';
        my $text      = logged($kind, 6000);
        my @numbers   = $text =~ /line (\d+) \.{200}$/mg;
        my ($dropped) = $text =~ /(\d+) log lines were dropped/;
        ok $dropped, 'the queue is bounded';
        is @numbers + $dropped, 6000, 'and every line is written or counted';
    };
}

done_testing;
