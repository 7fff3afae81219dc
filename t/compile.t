#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use IPC::Open3 'open3';
use Module::CoreList;
use Path::Tiny 'path';
use Pod::Checker 'podchecker';
use Test::More;

my @files;
path($_)->visit(
    sub ($file, $) {
        push @files, "$file"
            if $file->is_file && ($file =~ /\.(?:pm|t)\z/ || ($file->lines({ count => 1 }))[0] =~ /\A#!.*perl/);
    },
    { recurse => 1 }
) for grep { -d } qw(bench bin lib samples t tools xt);

sub perl_says (@arguments) {
    my $pid = open3(my $input, my $output, undef, $^X, '-Ilib', '-It/lib', @arguments);
    close $input;
    my $result = do { local $/ = undef; readline $output };
    waitpid $pid, 0;
    return $result;
}

ok scalar(grep { $_ eq 'bin/regent' } @files), 'the programs are found';

# The modules share one process: each by itself would compile most of the others again.
my @modules   = sort grep { m{\A(?:t/)?lib/.*\.pm\z} } @files;
my %is_module = map       { $_ => 1 } @modules;
is perl_says(
    '-e',
    'for (@ARGV) { local @INC = @INC; require } print scalar @ARGV',
    map { s{\A(?:t/)?lib/}{}r } @modules
    ),
    scalar @modules,
    'the modules compile, without a warning';
is perl_says('-c', $_), "$_ syntax OK\n", "$_ compiles, without a warning" for sort grep { !$is_module{$_} } @files;
cmp_ok podchecker($_, \*STDERR, -warnings => 0), '<=', 0, "the POD of $_ is valid"
    for grep { path($_)->slurp =~ /^=head1/m } @files;

my @loaded = map { s{/}{::}gr =~ s/\.pm\z//r } grep { /\.pm\z/ } split ' ',
    perl_says(qw(-MRegent::Node::Helper -MRegent::Node::CLI -e), 'print "$_ " for keys %INC');
is scalar(grep { /\ARegent::Node::(?:Helper|CLI)\z/ } @loaded), 2, 'the node helper loads';
is_deeply [grep { !/\ARegent\b/ && !Module::CoreList->is_core($_, undef, 5.026) } @loaded], [],
    'the node helper needs only core modules';

done_testing;
